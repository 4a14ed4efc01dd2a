# NIXL cannot load one decode worker's metadata, which ends prefill's thread for all handshakes.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: crash/NixlError-in-transport.import_registration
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
- {kind: library_error, target: handshake, at_ms: 0, worker: prefill}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
sglang:
  args:
    all: {disaggregation_transfer_backend: nixl}
