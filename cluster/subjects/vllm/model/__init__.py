"""vLLM's whole engine over a model that writes tags. Exported tests have this code too."""
