version: 2
fails:
  title: With a window of one token, Mooncake waits for ever for a load of no blocks
  severity: hang
  finding: progress/stuck-in-queue
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: >-
    Mooncake, and a model with only a window of one token. No real model has one, so a hunt does not draw it.
  conditions: [MooncakeConnector, window=1]
  cause: >-
    The scheduler waits for a load of no blocks, and such a load is never reported
    (`mooncake_connector.py:2962`).
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: window, window: 1}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5], max_tokens: 2}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
