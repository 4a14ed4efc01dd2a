"""Keeps code under test in a process of its own, so that it can neither end, hang nor pollute kvrig."""
