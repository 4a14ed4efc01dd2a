"""Writes a finding of the scheduler's alone as a short test, in the style of vLLM's own unit tests."""
