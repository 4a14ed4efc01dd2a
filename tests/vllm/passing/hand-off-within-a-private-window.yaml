# vLLM leaves out a load that it would replay whole.
version: 2
runtime: sim
subject: vllm
model: tiny-moe
groups:
- {kind: ring, window: 3}
- {kind: private_window, window: 2}
- {kind: window, window: 3}
- {kind: full}
engine: {block_size: 3, blocks: 19, max_batched_tokens: 4, max_seqs: 8}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [6, 3, 4]
    max_tokens: 1
    at_ms: 9
    stop_token_ids: [0]
  - prompt_token_ids: [6, 3, 4, 7, 0, 1]
    max_tokens: 6
    at_ms: 409
  - prompt_token_ids: [6, 3, 4, 7, 0]
    max_tokens: 1
    at_ms: 409
    stop_token_ids: [3]
  - prompt_token_ids: [3, 4, 5, 2, 2, 3]
    max_tokens: 1
    at_ms: 409
faults:
- {kind: abort, when: loading, request: 3, ms: 750.0}
cost:
  prefill_ms: [1, 0, 0]
  decode_ms: [1, 0, 0]
  kv_bytes_per_token: 333333333
  link_gbps: 1000.0
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: NixlConnector, kv_role: kv_producer}
        - kv_connector: SimpleCPUOffloadConnector
          kv_connector_extra_config: {cpu_bytes_to_use: 24576}
          kv_role: kv_both
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: NixlConnector, kv_role: kv_consumer}
        - kv_connector: SimpleCPUOffloadConnector
          kv_connector_extra_config: {cpu_bytes_to_use: 24576}
          kv_role: kv_both
  mixed_precision: true
