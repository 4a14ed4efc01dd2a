version: 2
fails:
  title: With Mooncake's old wire format, a lost registration ends prefill's transfer thread
  severity: crash
  finding: crash/RuntimeError-in-conn.transfer_worker
  releases: ['1.0']
  needs: Mooncake, a decode worker on the old wire format, and a connection that breaks.
  conditions: [mooncake, SGLANG_DISAGGREGATION_MAX_HEADER_VER=0, 'fault:disconnect']
  cause: >-
    Decode registers once, with no acknowledgement (`disaggregation/common/conn.py:3511`). On the old wire
    format, prefill accepts its requests all the same, and the look-up of the peer raises
    (`mooncake/conn.py:3351`).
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
