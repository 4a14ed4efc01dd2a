version: 2
fails:
  title: Prefill keeps the room of each failed copy for ever
  severity: leak
  finding: leak/host-table-MooncakeKVManager._deferred_ack_poisoned_rooms
  other_ids: [leak/host-table-NixlKVManager._deferred_ack_poisoned_rooms]
  releases: ['1.0']
  needs: Either backend, and a copy that fails.
  cause: >-
    A room whose copy may still be running is put into `_deferred_ack_poisoned_rooms` (`common/conn.py:1695`).
    It is dropped only when the same room opens again (`common/conn.py:1169`), and a router draws its rooms at
    random. It costs one number for each failure. To fix it, expire the room after decode's hold has ended.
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
- {kind: transfer_fail, when: loading, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
