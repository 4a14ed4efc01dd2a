# The first token is lost with its connection, and the report of success is not. Decode gives a wrong token.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: output/wrong-token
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
- {kind: disconnect, when: loading, worker: prefill, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
sglang:
  env:
    all: {SGLANG_MOONCAKE_SEND_AUX_TCP: true}
