"""Transports move pages between pools and know nothing of requests."""
