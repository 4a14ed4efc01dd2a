version: 2
fails:
  title: MoRIIO reads into cached blocks that other requests are using
  severity: wrong-kv
  finding: race/block-reused-under-compute-of-live-request
  other_ids: [race/load-beside-own-load]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's read mode, and a prefix hit on decode. It needs no fault.
  conditions: [MoRIIOConnector, read_mode, prefix_cache]
  cause: >-
    The whole table is read (`moriio_connector.py:1241`), with blocks that other requests are using. They get
    KV for the same tokens, so little harm is done unless the read fails. Write mode did the same before 0.35.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 12, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 20}
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1, 6], max_tokens: 2, at_ms: 20}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
