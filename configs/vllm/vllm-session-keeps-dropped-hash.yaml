version: 2
fails:
  title: With streaming input, a block is cached under the hash of a dropped token
  severity: other-request-kv
  finding: content/slot-not-filled
  releases: ['0.31']
  fixed_in: '0.33'
  needs: Streaming input, and a piece whose answer fills a block. It needs no fault.
  conditions: [streaming, '!mamba']
  cause: >-
    The token that answers the piece is dropped and the block's hash is kept (0.31's
    `_update_request_as_session`), so the next piece's KV is cached as the dropped token's.
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 4}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4]
    max_tokens: 1
    pieces:
    - {end: 3}
  - prompt_token_ids: [1, 2, 3, 7, 1]
    max_tokens: 1
  concurrency: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
