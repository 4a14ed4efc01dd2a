"""Tells a CI system how a run or a hunt ended, from its summary alone."""
