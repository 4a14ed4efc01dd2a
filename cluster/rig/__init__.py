"""Joins engine, faults and checkers into the worker and the session that both runtimes run."""
