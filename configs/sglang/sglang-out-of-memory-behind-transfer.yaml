version: 2
fails:
  title: Decode aborts its last running request for lack of memory that a transfer holds
  severity: failed-request
  finding: outcome/unexplained-failure-after-running
  releases: ['1.0']
  needs: Outputs longer than `num_reserved_decode_tokens`, and a full pool. It needs no fault.
  cause: >-
    Admission leaves room for the running batch only (`_need_space_for_single_req`, `decode.py:2866`), and
    retraction aborts the last request on the view that nothing else holds the pool
    (`managers/schedule_batch.py:372`). With the default reserve of 512 tokens this needs long outputs. Pages
    that are locked for a write to the host tier have the same effect, on a colocated worker too. To fix it,
    let a decode worker retract that request too, and resume it only with room for one more token.
  message_has: Out of memory even after retracting
  threads: ['https://github.com/sgl-project/sglang/pull/14948']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 2, blocks: 7}
workload:
  requests:
  - prompt_token_ids: [2, 0, 2, 3, 3, 2, 2]
    max_tokens: 7
  - prompt_token_ids: [7, 5, 6, 5, 2, 4, 7, 1, 0]
    max_tokens: 1
cost: {prefill_ms: [1, 0, 0], decode_ms: [3, 0, 0], link_gbps: 0.001}
