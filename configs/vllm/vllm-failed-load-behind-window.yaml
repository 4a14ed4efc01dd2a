version: 2
fails:
  title: After a failed load, a model with only sliding windows attends to the null block
  severity: wrong-kv
  finding: content/block-missing-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    A model with only sliding-window layers, a failure that is reported by block, as Mooncake's is, and
    `recompute`.
  conditions:
  - MooncakeConnector|MooncakePullConnector|MooncakeStoreConnector|MoRIIOConnector
  - window
  - '!kind=full'
  - fault:transfer_fail|fault:library_error|fault:library_refusal|fault:kill|fault:disconnect
  - on_failure=recompute
  cause: >-
    The request goes back to its first failed block (`scheduler.py:4004`). What lies before that was outside
    the loaded window, so attention reads the null block.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: window, window: 4}]
engine: {block_size: 4, blocks: 8}
transfer: {on_failure: recompute, lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 2, 4], max_tokens: 1}
faults:
- {kind: transfer_fail, when: queued, request: 0}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
