version: 2
fails:
  title: With a sliding window and drafts, MoRIIO reads each block into the wrong place
  severity: wrong-kv
  finding: content/wrong-load
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's read mode, a sliding window and drafts. It needs no fault.
  conditions: [MoRIIOConnector, read_mode, window|private-window, drafts]
  cause: >-
    Decode's table is clipped from its end, which includes room for drafts (`moriio_connector.py:1241`), so
    each block is read into the next one's place. With blocks shorter than the drafts it raises instead, on
    any model (`:1720`).
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: window, window: 7}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 12, draft_tokens: 2, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1, 6, 0, 7, 3, 2, 2, 6], max_tokens: 6}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6, 4, 3, 1, 2, 0, 4, 5], max_tokens: 4, at_ms: 5}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
