"""The merge gate: runs the same scenarios before and after a change, and says what the change made worse."""
