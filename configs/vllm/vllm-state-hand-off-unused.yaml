version: 2
fails:
  title: With NIXL and Mamba layers, decode computes a whole prompt that it could have loaded
  severity: slow
  finding: reuse/unexplained-recompute
  releases: ['0.35', '0.36']
  needs: >-
    NIXL, Mamba layers with prefix caching, and a prompt whose attention KV decode has already. It needs no
    fault.
  conditions: [NixlConnector, mamba]
  cause: >-
    NIXL is told of the attention hit, and finds nothing to load. The scheduler then sees that no state backs
    that hit and drops it (`scheduler.py:1356`), so decode computes the whole prompt. No output is wrong.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
- {kind: recurrent}
engine: {block_size: 4, blocks: 7, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [6, 0, 3, 7, 1, 3, 1, 6, 2, 4]
    max_tokens: 1
  - prompt_token_ids: [6, 0, 3, 7, 1, 3, 1, 6, 2]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
