version: 2
fails:
  title: Prefill keeps a room for ever if decode's message comes after a refusal or an abort
  severity: leak
  finding: leak/host-table-MooncakeKVManager.request_status
  other_ids: [leak/host-table-NixlKVManager.request_status]
  releases: ['1.0']
  needs: Either backend, and a request that prefill refuses or aborts before decode's pages arrive.
  cause: >-
    If decode's pages arrive for a request that prefill has refused or has already ended, they create its
    entries in `request_status`, `transfer_infos` and `req_to_decode_prefix_len` (`_on_transfer_info_ready`,
    `common/conn.py:750`). Only a sender removes those, and the room has none. To fix it, expire a room that
    has no sender after the bootstrap timeout.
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
- {kind: reject, when: handoff, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
