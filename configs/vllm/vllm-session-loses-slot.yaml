version: 2
fails:
  title: With streaming input, a loaded request takes a session's slot and the engine crashes
  severity: crash
  finding: crash/AssertionError-in-states.add_request
  releases: ['0.35', '0.36']
  needs: >-
    A prompt that arrives in pieces, a full batch, and a request whose load has ended ahead of that session in
    the queue. It needs no fault.
  conditions: [streaming]
  cause: >-
    A session keeps its slot in the model runner, but is no longer counted once its next piece has come
    (`scheduler.py:1202`). The loaded request is admitted, and the runner has no slot for it
    (`v1/worker/gpu/states.py:99`).
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 14, max_batched_tokens: 3, max_seqs: 1, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [2, 4, 2, 7]
    max_tokens: 1
  - prompt_token_ids: [0, 0, 2, 3, 5, 5, 7]
    max_tokens: 1
    at_ms: 9
    pieces:
    - {end: 6}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
