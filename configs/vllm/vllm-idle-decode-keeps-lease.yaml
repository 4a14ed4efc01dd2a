version: 2
fails:
  title: With NIXL, an idle decode worker does not release the lease of a refused request
  severity: leak
  finding: leak/unexplained-expiry-of-cancelled-request
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL, and a decode worker whose first request from a prefill worker is refused or aborted.
  conditions: [NixlConnector, 'fault:reject|fault:abort']
  cause: >-
    The release waits for the handshake (`nixl/pull_worker.py:188`), and only a later step sends it (`:85`).
    An idle engine takes none, so the blocks stay until the lease runs out. No output is wrong.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [4, 2, 0, 5, 1, 1]
    max_tokens: 1
faults:
- {kind: reject, when: handoff, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
