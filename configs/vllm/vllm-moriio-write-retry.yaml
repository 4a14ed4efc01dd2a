version: 2
fails:
  title: When the decode leg is sent twice, MoRIIO runs it on blocks that were never written
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    MoRIIO's write mode, and a decode leg that is sent again with the same `transfer_id`. A service mesh does
    so behind any proxy. MoRIIO's example proxy and llm-d do not retry themselves.
  conditions: [MoRIIOConnector, '!read_mode', 'fault:retry']
  cause: >-
    The retry takes over that id (`moriio_connector.py:854`), and so the end of the first attempt's write
    (`:3276`). Nothing was written to its own blocks.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
faults:
- {kind: retry, when: loading, request: 0}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
