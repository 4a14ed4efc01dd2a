"""The simulator's side of another project's engine: its node, and the host of its stand-ins."""
