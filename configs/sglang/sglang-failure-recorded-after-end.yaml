version: 2
fails:
  title: With NIXL, a copy that fails after its request has ended leaves its reason behind
  severity: leak
  finding: leak/host-table-NixlKVManager.failure_records
  releases: ['1.0']
  needs: NIXL, and a decode worker that dies under a copy.
  conditions: [nixl]
  cause: >-
    NIXL's transfer thread records the failure of a room that the scheduler has already cleared
    (`nixl/conn.py:1896`), so nothing removes it from `failure_records`. To fix it, record it only for a room
    that is still open.
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5, mode: push}
workload:
  requests:
  - {prompt_token_ids: [0], max_tokens: 1}
  - {prompt_token_ids: [1], max_tokens: 1, at_ms: 4000}
faults:
- {kind: kill, when: loading, worker: decode, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
  link_gbps: 0.0001
sglang:
  args:
    all: {disaggregation_transfer_backend: nixl}
