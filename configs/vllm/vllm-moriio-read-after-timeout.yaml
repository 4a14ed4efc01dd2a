version: 2
fails:
  title: MoRIIO reads another request's KV when a request reaches decode late
  severity: other-request-kv
  finding: content/loaded-after-lease-ended
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's read mode, and a request that reaches decode after `defer_timeout`.
  conditions: [MoRIIOConnector, read_mode, '!fault:retry', '!choices']
  cause: >-
    Prefill frees the blocks (`moriio_connector.py:2008`), and decode reads them without asking whether they
    are still held.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 5, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
  - {prompt_token_ids: [3], max_tokens: 1, at_ms: 1200}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6, 4, 3, 1, 2], max_tokens: 2, at_ms: 1300}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1,
  delays: [{receiver: decode, message: submit, request: 0, ms: 1500}]}
