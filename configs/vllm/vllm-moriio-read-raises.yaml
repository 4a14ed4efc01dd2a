version: 2
fails:
  title: An error from MoRI's `batch_read` kills the engine
  severity: crash
  finding: crash/LibraryError-in-moriio_engine.read_remote_data
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's read mode, and a `batch_read` that raises.
  conditions: [MoRIIOConnector, read_mode, 'fault:library_error']
  cause: >-
    A failed status fails the load, but an exception is not caught (`moriio_connector.py:4615`), so the engine
    dies.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 2, 3, 4, 5]
    max_tokens: 1
faults:
- {kind: library_error, target: transfer, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MoRIIOConnector
      kv_role: kv_producer
      kv_connector_extra_config: {read_mode: true}
    decode:
      kv_connector: MoRIIOConnector
      kv_role: kv_consumer
      kv_connector_extra_config: {read_mode: true}
