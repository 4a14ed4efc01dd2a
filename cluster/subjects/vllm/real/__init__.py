"""Holds `example`, whose module path stored configs name."""
