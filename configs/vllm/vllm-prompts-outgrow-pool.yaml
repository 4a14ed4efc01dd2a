version: 2
fails:
  title: With NIXL, a call fails if its prompts do not fit prefill's pool together
  severity: failed-request
  finding: outcome/unexplained-failure-of-a-choice
  releases: ['0.35', '0.36']
  needs: NIXL, and prompts of one call that do not fit prefill's pool together. It needs no fault.
  conditions: [NixlConnector, prompts]
  cause: >-
    The response waits for the last prompt, which gets blocks only when the first one's lease has run out.
    Decode is then sent that lease.
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 3, steps_in_flight: 1}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompts: [[1, 2, 3, 4, 5], [5, 4, 3, 2, 1]]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
