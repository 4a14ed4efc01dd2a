# Decode's one registration is lost with its connection, and prefill's transfer thread dies.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: crash/RuntimeError-in-conn.transfer_worker
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5, mode: push}
workload:
  requests:
  - prompt_token_ids: [0, 1, 2, 3, 4, 5]
    max_tokens: 2
faults:
- {kind: disconnect, when: handoff, worker: decode, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
sglang:
  env:
    decode: {SGLANG_DISAGGREGATION_MAX_HEADER_VER: 0}
