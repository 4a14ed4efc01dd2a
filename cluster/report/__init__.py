"""What a run leaves behind: the summary and the run folder."""
