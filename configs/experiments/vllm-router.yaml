# The real vllm-router, before real vLLM API servers. It needs `pip install vllm-router`; see docs/routers.md.
version: 2
runtime: ray
subject: vllm
model: tiny-dense
workers: {prefill: 2, decode: 2}
engine: {blocks: 256, max_batched_tokens: 256}
transfer: {lease_s: 10}
router:
  command: [
    vllm-router, --vllm-pd-disaggregation, --policy, round_robin,
    --host, "{host}", --port, "{port}", --prometheus-host, "{host}", --prometheus-port, "{free_port}",
    --prefill, "{prefill_url}", --decode, "{decode_url}",
    # Its defaults take minutes to notice that a worker is back.
    --worker-startup-check-interval, 1, --health-check-interval-secs, 1, --cb-timeout-duration-secs, 1,
  ]
  ready: /health
