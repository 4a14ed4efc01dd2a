version: 2
fails:
  title: Priority scheduling caches the blocks of a request that it preempts before they are written
  severity: wrong-kv
  finding: publish/cached-too-soon
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Priority scheduling, a full pool, and a store that pins blocks or drafts that add one. It needs no fault.
  conditions: [priorities]
  cause: >-
    A request's blocks are cached as soon as it is scheduled. A more urgent one can preempt it in the same
    step (`scheduler.py:1034`), and nothing takes those blocks out of the cache. A later hit reads a slot that
    was never written.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 12, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [6]
    max_tokens: 1
  - prompt_token_ids: [3]
    max_tokens: 1
    priority: 1
  - prompt_token_ids: [6, 5, 6, 1, 4, 1, 0, 0, 5, 4, 7, 4, 0]
    max_tokens: 1
    at_ms: 29.0
    priority: 2
  - prompt_token_ids: [0, 0, 6, 2, 7]
    max_tokens: 1
    at_ms: 56.0
    priority: 1
  - prompt_token_ids: [0, 0, 6, 2, 7, 7, 7, 4, 0]
    max_tokens: 1
    at_ms: 56.0
    priority: 1
  - prompt_token_ids: [0]
    max_tokens: 1
    priority: 1
  - prompt_token_ids: [4, 0, 7, 7, 5, 7, 6]
    max_tokens: 2
    at_ms: 56.0
    priority: 1
  - prompt_token_ids: [1, 1, 5, 2, 5, 2, 0, 1]
    max_tokens: 2
    at_ms: 56.0
    priority: 1
  - prompt_token_ids: [4, 0, 7, 7, 5, 7, 6, 1, 0]  # with `on_violation: continue`, it reads that block
    max_tokens: 1
    at_ms: 400
cost:
  prefill_ms: [1.0, 0.0, 0.0]
  decode_ms: [4.0, 0.0, 0.0]
  link_gbps: 0.002
vllm:
  kv_transfer_config:
    colocated: {kv_connector: MooncakeStoreConnector, kv_role: kv_both}
