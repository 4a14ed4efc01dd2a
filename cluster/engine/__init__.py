"""What every worker shares. No I/O, clock, torch or Ray."""
