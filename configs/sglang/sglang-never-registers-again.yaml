# Decode's one registration is lost with its connection, and every later request to that prefill fails.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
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
