# A loaded state is stored from a block that no step has named since another request had it.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
- {kind: recurrent}
engine: {block_size: 4, blocks: 18, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 2, 4, 2, 5, 6, 0, 6, 1, 4, 5, 7, 1, 3, 6, 1, 6, 7, 5, 4]
    max_tokens: 2
  - prompt_token_ids: [1, 2, 4, 2, 5, 6, 0, 6, 1, 4, 5, 7, 1, 3, 6, 1, 6, 7, 5, 4, 7, 2, 3, 7, 0]
    max_tokens: 1
  - prompt_token_ids: [4, 4, 5, 0, 1, 4, 1, 3, 6, 3, 6, 1, 0, 6, 4, 4, 6, 4, 3, 2, 3, 2, 1, 1, 4]
    max_tokens: 1
  concurrency: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: NixlConnector, kv_role: kv_consumer}
        - kv_connector: OffloadingConnector
          kv_role: kv_both
          kv_connector_extra_config: {cpu_bytes_to_use: 32768}
