"""Moves pages between pools, and knows nothing of what they hold."""
