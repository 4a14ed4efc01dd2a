version: 2
fails:
  title: MoRIIO keeps the state of a write that is released during the handshake
  severity: leak
  finding: leak/host-table-MoRIIOWriter._transfer_states
  releases: ['0.35', '0.36']
  needs: MoRIIO's write mode, and a release that comes during prefill's handshake.
  conditions: [MoRIIOConnector, '!read_mode']
  cause: >-
    The write's state is made before the handshake (`moriio_engine.py:192`). The write is then refused, and
    nothing drops that state.
  lines_of: '0.36'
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
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
proxy: {like: careful, dispatch: together}
workload:
  requests:
  - prompt_token_ids: [4]
    max_tokens: 1
    at_ms: 0
  - prompt_token_ids: [2]
    max_tokens: 1
    at_ms: 200
  - prompt_token_ids: [1]
    max_tokens: 1
    at_ms: 400
faults:
- {kind: library_delay, when: queued, request: 0, target: handshake}
- {kind: reject, when: handoff, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
