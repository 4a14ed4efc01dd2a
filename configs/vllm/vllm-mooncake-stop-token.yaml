# A prompt whose first token is a stop token is never sent, and its decode worker waits until it times out.
version: 2
fails:
  finding: outcome/unexplained-failure-in-queue
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2, stop_token_ids: [0, 1, 2, 3, 4, 5, 6, 7]}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
