version: 2
fails:
  title: After prefill restarts, MoRIIO reads the old worker's block numbers from the new one
  severity: wrong-kv
  finding: content/wrong-load
  releases: ['0.36']
  needs: >-
    MoRIIO's read mode, and a prefill worker that restarts at the same address while a request queues on
    decode.
  conditions: [MoRIIOConnector, read_mode, 'fault:kill']
  cause: >-
    A peer is known by its host and port alone. Decode makes its handshake with the new worker, and reads the
    old one's block numbers there.
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 24, max_seqs: 1, steps_in_flight: 1}
transfer: {lease_s: 0.5, on_failure: fail}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1]  # it needs no read, and keeps decode busy until prefill is back
    max_tokens: 50
  - prompt_token_ids: [6, 4, 2, 3, 0, 6]
    max_tokens: 1
faults:
- {kind: kill, when: handoff, request: 1, worker: prefill}
groups:
- {kind: full}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MoRIIOConnector
      kv_connector_extra_config: {read_mode: true}
      kv_role: kv_producer
    decode:
      kv_connector: MoRIIOConnector
      kv_connector_extra_config: {read_mode: true}
      kv_role: kv_consumer
