"""SGLang's scheduler with no weights, no GPU and no other process. Exported tests have this code too."""
