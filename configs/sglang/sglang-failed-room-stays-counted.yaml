version: 2
fails:
  title: Prefill keeps a count for each transfer that fails or is aborted
  severity: leak
  finding: leak/host-table-NixlKVManager._staging_outstanding
  other_ids: [leak/host-table-MooncakeKVManager._staging_outstanding]
  releases: ['1.0']
  needs: Either backend, and a transfer that fails or is aborted between two chunks.
  cause: >-
    A room that fails or is aborted may have no last chunk to remove its entry in `_staging_outstanding`
    (`mooncake/conn.py:3687`, `nixl/conn.py:1840`, `1889`). The entry is dropped only when the same room opens
    again (`common/conn.py:1169`), and a router draws its rooms at random. To fix it, expire the entry after
    decode's hold has ended.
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
- {kind: transfer_fail, when: loading, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
sglang:
  args:
    all: {disaggregation_transfer_backend: nixl}
