"""Frozen data that every layer shares: config, ids, messages, commands and events."""
