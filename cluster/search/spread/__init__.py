"""`hunt --address`: runs the scenarios on other machines, and plans, counts and shrinks here."""
