version: 2
fails:
  title: With NIXL push and more decode ranks, prefill keeps a registration of every request
  severity: leak
  finding: leak/host-table-NixlPushConnectorWorker._pending_d_registrations
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    NIXL push, more decode ranks than prefill ranks, and a request that reaches decode after prefill has
    ended. It needs no fault.
  conditions: [NixlPushConnector, ranks]
  cause: >-
    Every decode rank registers its blocks. The first starts the write, and the others stay in a dict that
    only a later end of that transfer would empty (`nixl/push_worker.py:345`). Host memory grows with every
    request.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
ranks: {decode: 2}
engine: {block_size: 4, blocks: 8}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4, 5]
    max_tokens: 1
  - prompt_token_ids: [2, 3]
    max_tokens: 1
    at_ms: 2500
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
