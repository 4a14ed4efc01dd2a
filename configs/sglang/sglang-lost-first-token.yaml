version: 2
fails:
  title: With Mooncake, a broken connection gives the client a wrong first token
  severity: wrong-kv
  finding: output/wrong-token
  releases: ['1.0']
  needs: Mooncake with `SGLANG_MOONCAKE_SEND_AUX_TCP`, and a connection that breaks.
  conditions: [mooncake, SGLANG_MOONCAKE_SEND_AUX_TCP, 'fault:disconnect']
  cause: >-
    With `SGLANG_MOONCAKE_SEND_AUX_TCP`, or with the NVLink memory pool, prefill sends the first token over
    ZeroMQ and counts it as delivered (`send_aux_tcp`, `disaggregation/mooncake/conn.py:2484`). If the
    connection breaks, the report of success goes over a new one, and decode uses whatever its buffer held.
    With ranks, only one of them may get the wrong token.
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
