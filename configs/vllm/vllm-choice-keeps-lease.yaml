version: 2
fails:
  title: With NIXL and `n` above 1, prefill holds blocks until their leases run out
  severity: leak
  finding: leak/unexplained-expiry-of-a-choice
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL pull, and several choices or prompts. It needs no fault.
  conditions: [NixlConnector, choices|prompts]
  cause: >-
    Prefill leases blocks for each choice, and decode hears of one lease. The others come back only by timing
    out.
  threads:
  - https://github.com/vllm-project/vllm/pull/43509
  - https://github.com/vllm-project/vllm/pull/38900
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3]
    max_tokens: 1
    n: 2
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
