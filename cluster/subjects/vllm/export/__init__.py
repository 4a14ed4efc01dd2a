"""Turns a finding into a test that needs only vLLM."""
