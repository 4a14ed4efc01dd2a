version: 2
fails:
  title: With MoRIIO, an abort while prefill loads from a store crashes the engine
  severity: crash
  finding: crash/AssertionError-in-scheduler._update_from_kv_xfer_finished
  releases: ['0.35', '0.36']
  needs: MoRIIO's write mode, beside a store, and an abort while prefill loads from it.
  conditions:
  - MoRIIOConnector
  - '!read_mode'
  - MooncakeStoreConnector|OffloadingConnector|SimpleCPUOffloadConnector|LMCacheMPConnector
  - fault:abort
  cause: >-
    MoRIIO reports every request that ends as sent (`moriio_connector.py:1829`), which frees its blocks under
    the load. The load's report then trips an assertion.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: MoRIIOConnector, kv_role: kv_producer}
        - {kv_connector: MooncakeStoreConnector, kv_role: kv_both}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 8, prefix_cache: false, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2, at_ms: 200}
  - {prompt_token_ids: [5, 1, 6], max_tokens: 2, at_ms: 300}
faults:
- {kind: abort, when: loading, request: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
