version: 2
fails:
  title: With MoRIIO, a hand-off that nobody reads can block prefill for ever
  severity: hang
  finding: progress/stuck-in-queue
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's read mode, and a hand-off that nobody reads.
  conditions: [MoRIIOConnector, read_mode, 'fault:kill|fault:abort|fault:reject']
  cause: >-
    A hand-off times out only in a step that has connector output (`moriio_connector.py:1949`). If its blocks
    keep every request waiting, there is no such step.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 4, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6], max_tokens: 2, at_ms: 1}
faults:
- {kind: kill, when: handoff, request: 0, worker: decode}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
