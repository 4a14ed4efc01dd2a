# The real Shepherd Model Gateway, before real vLLM API servers. It needs `pip install smg`; see docs/routers.md.
version: 2
runtime: ray
subject: vllm
model: tiny-dense
workers: {prefill: 2, decode: 2}
engine: {blocks: 256, max_batched_tokens: 256}
transfer: {lease_s: 10}
router:
  command: [
    smg, launch, --pd-disaggregation, --backend, vllm, --disable-tokenizer-autoload, --policy, round_robin,
    --host, "{host}", --port, "{port}", --prometheus-host, "{host}", --prometheus-port, "{free_port}",
    # Its defaults take minutes to notice that a worker is back.
    --worker-startup-check-interval, 1, --health-check-interval-secs, 1, --cb-timeout-duration-secs, 1,
  ]
  # Only here can a worker's connector be named. With --prefill and --decode it hands nothing off.
  register:
    path: /workers
    body: {url: "{url}", worker_type: "{role}", runtime_type: vllm, kv_connector: NixlConnector}
  ready: /readiness
