"""The prefill role: computes a prompt and hands its KV to a decode worker."""
