# Four decode ranks share two KV heads, and a push writes attention's KV to only one rank of each pair.
version: 2
fails:
  finding: content/slot-not-filled
  releases: ['0.35']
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
