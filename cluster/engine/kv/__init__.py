"""The paged KV cache: one pool, a manager per group kind, and zeroing."""
