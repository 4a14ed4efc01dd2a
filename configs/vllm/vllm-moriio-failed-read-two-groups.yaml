version: 2
fails:
  title: MoRIIO stops the engine when a read fails on a model with two KV cache groups
  severity: crash
  finding: crash
  other_ids: [crash/TransferError-in-moriio_engine.waiting_for_transfer_complete]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's read mode, a failed read and two groups.
  conditions:
  - MoRIIOConnector
  - read_mode
  - fault:transfer_fail|fault:library_error|fault:library_refusal|fault:kill|fault:disconnect
  - window|private-window|ring|mamba
  cause: >-
    The failure is reported by block (`moriio_connector.py:3441`), which the scheduler refuses for such a
    model (`scheduler.py:4059`). In 0.36 the connector stops the engine itself, on purpose.
  lines_of: '0.35'
  documented_limit: true
  message_has: MoRIIO batch wait failed
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}, {kind: window, window: 8}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 4}
faults:
- {kind: transfer_fail, when: loading, request: 0}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
