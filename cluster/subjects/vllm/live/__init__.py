"""vLLM on Ray: each engine in its own actor, on the real transfer libraries."""
