version: 2
fails:
  title: With streaming input, waiting sessions hold the whole pool for ever
  severity: hang
  finding: progress/stuck-after-running
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Prompts that arrive in pieces, and a pool that is full of those sessions and of loaded requests. It needs
    no fault.
  conditions: [streaming]
  cause: >-
    A session waits for its next piece with its blocks, and only running requests are preempted. When the
    first in the queue cannot get its blocks, the loop stops there (`scheduler.py:1664`), and nothing ever
    frees any.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 2}
workload:
  requests:
  - prompt_token_ids: [1, 1, 1, 1, 1]
    max_tokens: 1
    pieces:
    - {end: 4}
  - prompt_token_ids: [2, 2, 2, 2, 2]
    max_tokens: 1
    pieces:
    - {end: 4}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
