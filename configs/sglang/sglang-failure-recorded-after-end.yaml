# A copy fails after its request has ended on prefill, and the reason is kept for ever.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: leak/host-table-NixlKVManager.failure_records
  releases: ['1.0']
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
