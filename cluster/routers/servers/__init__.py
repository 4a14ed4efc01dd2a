"""The `vllm serve` workers behind the router. Only `model`, `watch` and `serve` import vLLM."""
