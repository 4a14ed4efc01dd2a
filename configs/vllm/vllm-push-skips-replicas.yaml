version: 2
fails:
  title: With Mamba layers, NIXL push sends no KV to ranks that share a head
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['0.35']
  fixed_in: '0.36'
  needs: >-
    NIXL push, Mamba layers, and more decode ranks than KV heads and than prefill ranks. It needs no fault.
  conditions: [NixlPushConnector, mamba, ranks]
  cause: >-
    Of the ranks that share a KV head, a read needs only one (`nixl/tp_mapping.py:127`). A push uses the same
    plan (`nixl/push_worker.py:679`), so the others get their state and no attention KV. It strikes every
    request.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-mamba
ranks: {prefill: 1, decode: 4}
engine: {block_size: 4, blocks: 12}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5], max_tokens: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
