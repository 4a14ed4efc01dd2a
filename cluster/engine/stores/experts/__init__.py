"""Routed-experts capture: a row per computed token, kept under the KV block hashes."""
