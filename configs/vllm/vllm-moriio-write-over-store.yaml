# Decode's scheduler asks for a write into blocks that a store to its offload tier still reads.
version: 2
fails:
  finding: race/load-over-store
  releases: ['0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
        - {kv_connector: OffloadingConnector, kv_role: kv_both, kv_connector_extra_config: {cpu_bytes_to_use: 262144}}
engine: {block_size: 4, blocks: 3, max_seqs: 4, max_batched_tokens: 16}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 1}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6], max_tokens: 1}
cost: {prefill_ms: [1, 0, 0], decode_ms: [1, 0, 0], latency_ms: 1, kv_bytes_per_token: 250000000, link_gbps: 1000}
