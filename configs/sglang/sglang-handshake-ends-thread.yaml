version: 2
fails:
  title: With NIXL, one failed handshake ends all later ones
  severity: crash
  finding: crash/NixlError-in-transport.import_registration
  other_ids: [crash/RemoteDisconnect-in-transport.import_registration]
  releases: ['1.0']
  needs: NIXL, and a handshake that fails.
  conditions: [nixl, 'fault:library_error|fault:library_refusal']
  cause: >-
    Nothing catches an error from NIXL's `add_remote_agent` (`disaggregation/nixl/transport.py:280`), so it
    ends the thread that takes every decode worker's messages (`nixl/conn.py:3704`).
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
- {kind: library_error, target: handshake, at_ms: 0, worker: prefill}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
sglang:
  args:
    all: {disaggregation_transfer_backend: nixl}
