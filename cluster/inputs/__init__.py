"""Reads what users write: configs, prompt files and traces."""
