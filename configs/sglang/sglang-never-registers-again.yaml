version: 2
fails:
  title: After a lost registration, every request between two workers fails
  severity: failed-request
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
  needs: A connection that breaks as decode registers.
  conditions: ['fault:disconnect']
  cause: >-
    On the current wire format prefill fails each such request at once (`drop_from_unregistered`,
    `disaggregation/common/conn.py:1028`). Decode registers again only after a send has failed or a transfer
    has timed out (`common/conn.py:3739`, `3760`), and neither happens. The fix is, on that answer, to drop
    the cached connection too.
  message_has: Prefill has no registration
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5, mode: push}
workload:
  requests:
  - {prompt_token_ids: [0], max_tokens: 1}
  - {prompt_token_ids: [1], max_tokens: 1, at_ms: 1000}
faults:
- {kind: disconnect, when: handoff, worker: decode, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
