version: 2
fails:
  title: With streaming input, a Mamba state keeps a token that was dropped
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['0.35', '0.36']
  needs: >-
    A prompt that arrives in pieces, Mamba layers, asynchronous scheduling, and a piece whose answer ends on a
    stop token. It needs no fault.
  conditions: [streaming, mamba]
  cause: >-
    A further step has already folded that token into the state. The scheduler drops the token and rewinds its
    count (`scheduler.py:3258`), but not the state, so the rest of the session is computed from a wrong one.
  lines_of: '0.36'
runtime: sim
subject: vllm
groups:
- {kind: full}
- {kind: recurrent}
workers: {colocated: 1}
engine: {block_size: 4, blocks: 10}
workload:
  requests:
  - prompt_token_ids: [1, 7, 2, 4, 6, 3, 2, 5]
    max_tokens: 1
    pieces:
    - {end: 6, finish: stop}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
