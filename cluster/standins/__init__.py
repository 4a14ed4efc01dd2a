"""Stand-ins for what an engine finds around it. They import nothing else of kvrig's.

The simulator runs these files, and an exported test has the same code pasted into it. So their top-level
names are unique, and they import names from each other, never modules.
"""
