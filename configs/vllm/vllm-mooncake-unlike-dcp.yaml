# Only decode deals a block's tokens out among its ranks, and Mooncake copies whole blocks as if it did not.
version: 2
fails:
  finding: content/wrong-push
  releases: ['0.36']
runtime: sim
subject: vllm
model: tiny-mla
ranks: {prefill: 1, decode: 2}
engine: {block_size: 4, blocks: 12}
vllm:
  args:
    decode: {decode_context_parallel_size: 2}
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6], max_tokens: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
