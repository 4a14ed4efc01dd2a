"""Threads, clocks, event loops and processes."""
