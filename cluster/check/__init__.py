"""The checkers. They share nothing with the engine but the protocol."""
