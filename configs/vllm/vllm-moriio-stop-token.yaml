version: 2
fails:
  title: MoRIIO hands over another request's KV when the first token is a stop token
  severity: other-request-kv
  finding: content/wrong-push
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    MoRIIO's write mode, and a prompt whose first token is a stop token. It needs no fault. The pool can be
    large: steady traffic reuses the blocks in time with 1,024 of them.
  conditions: [MoRIIOConnector, '!read_mode', stop-token]
  cause: >-
    Only a request that ends by length keeps its blocks (`moriio_connector.py:1891`). Here they are freed
    before they are written, and decode gets another request's KV. In read mode nothing is handed off, so
    decode computes the prompt itself.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 4, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2, stop_token_ids: [0, 1, 2, 3, 4, 5, 6, 7]}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6], max_tokens: 2, at_ms: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
