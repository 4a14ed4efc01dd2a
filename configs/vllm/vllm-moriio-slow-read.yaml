version: 2
fails:
  title: MoRIIO stops the engine when a read times out
  severity: crash
  finding: crash/TransferError-in-moriio_engine.waiting_for_transfer_complete
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's read mode, and a read that outlasts `transfer_timeout`.
  conditions: [MoRIIOConnector, read_mode, fault]
  cause: The read cannot be cancelled, so the engine stops on purpose (`moriio_connector.py:3407`).
  lines_of: '0.35'
  documented_limit: true
  message_has: RDMA transfer timed out
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
faults:
- {kind: stall, when: loading, request: 0, target: transfer, ms: 600}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
