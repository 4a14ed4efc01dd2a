version: 2
fails:
  title: After a failed handshake, MoRIIO fails the next reads however much later they come
  severity: failed-request
  finding: outcome/unexplained-failure-after-running
  releases: ['0.36']
  needs: MoRIIO's `read_mode`, and a handshake that fails.
  conditions: [MoRIIOConnector, read_mode, 'fault:library_error|fault:library_refusal']
  cause: >-
    Decode shuns that peer for a while on purpose, but counts the while in steps that have a read for it, and
    not in time (`moriio_connector.py:3671`). So under light traffic, requests fail long after the peer is well.
  lines_of: '0.36'
seed: 31
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
ranks: {prefill: 4, decode: 4}
engine: {block_size: 2, blocks: 6, max_batched_tokens: 3}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 1]
    max_tokens: 1
  - prompt_token_ids: [3, 4]
    max_tokens: 1
  - prompt_token_ids: [2, 7]
    max_tokens: 1
  - prompt_token_ids: [6, 2]
    max_tokens: 1
    at_ms: 626.0
faults:
- {kind: library_error, when: queued, request: 1, target: handshake, worker: decode, for_ms: 200.0}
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
