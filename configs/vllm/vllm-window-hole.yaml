version: 2
fails:
  title: With NIXL, Mooncake or MoRIIO, decode can lack the oldest slot of a sliding window
  severity: wrong-kv
  finding: content/block-missing-after-load
  other_ids: [content/slot-not-filled]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: A hand-off and a sliding window. It needs no fault.
  conditions:
  - NixlConnector|NixlPushConnector|MooncakeConnector|MooncakePullConnector|MoRIIOConnector
  - window
  cause: >-
    After loading a whole prompt of N tokens, decode runs the last one again (`scheduler.py:3854`). Its window
    blocks were chosen for position N. When that window starts on a block's edge, the oldest slot that N − 1
    attends to is in the null block. With blocks of 16, that is one slot of one step, for one longer prompt in
    16. Mooncake and MoRIIO have it too. MoRIIO reads prefill's null block there, as NIXL does into larger
    blocks, so decode attends to zeros.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: window, window: 8}
engine: {block_size: 4, blocks: 9, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 0, 1, 3]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
