version: 2
fails:
  title: With Mooncake, decode waits nine minutes for a prefill worker that has died
  severity: slow
  finding: progress/unexplained-wait
  releases: ['0.31', '0.33', '0.34']
  fixed_in: '0.35'
  needs: Mooncake, and a prefill worker that dies during a hand-off.
  conditions: [MooncakeConnector, 'fault:kill']
  cause: >-
    Decode waits out its whole timeout, which is nine minutes by default. 0.35 notices the lost connection.
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 4, 3, 3, 5, 3, 2, 3, 0]
    max_tokens: 2
    at_ms: 0
faults:
- {kind: kill, when: loading, request: 0, worker: prefill}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
