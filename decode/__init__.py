"""The decode role: receives a prompt's KV and generates from it."""
