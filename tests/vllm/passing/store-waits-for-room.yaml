# An ended request stays in Offloading's tables until there is room, or its blocks are reused.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
- {kind: recurrent}
engine: {block_size: 4, blocks: 98, max_batched_tokens: 64, max_seqs: 256, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0, 6, 0, 3, 3]
    max_tokens: 9
    at_ms: 5141
  - prompt_token_ids: [3, 2, 5, 6, 4, 4, 4, 6, 7, 1, 7, 2, 1, 7, 2, 6, 6, 4, 7, 5, 6, 1, 6, 2, 0, 3, 5, 0, 5, 3,
      6, 4, 5, 2, 2, 2, 1, 7, 6, 5, 4, 1, 3, 5, 6, 0, 6, 5, 2, 3, 6, 0, 6, 5, 7, 4, 2, 0, 0, 7, 1, 1, 3, 3, 4, 3,
      1, 6, 0, 4, 4, 5, 0, 2, 1, 5, 7, 7, 6, 2, 2, 5, 0, 5, 6, 7, 2, 0, 2, 4, 0, 4, 1, 0, 3, 5, 7, 2, 5, 6, 4, 1,
      5, 0, 2, 6, 7, 1, 1, 5, 3, 7, 2, 6, 1, 7, 6, 7, 6, 0, 6, 5, 3, 3, 2, 2, 0, 1, 1, 7, 3, 1, 3, 1, 0, 2, 7, 6,
      3, 4, 1, 1, 0, 7, 3, 0, 2, 0, 6, 7, 4, 3, 5, 7, 7, 2, 0, 6, 6, 4, 7, 7, 3, 1, 0, 7, 7, 7, 1, 1, 6, 2, 6, 5,
      3, 1, 6, 2, 3, 5, 5, 7, 1, 3, 3, 7, 7, 2, 7, 4, 6, 5, 5, 5, 1, 6, 1, 6, 5, 1, 4, 5, 0, 0, 2, 7, 7, 1, 5, 3,
      1, 7, 0, 2, 3, 5, 7, 1, 2, 3, 1, 3, 0, 1, 5, 3, 1, 5, 6, 5, 3, 2, 5, 6, 6, 0, 1, 1, 1, 1, 0, 3, 5, 6, 7, 5,
      3, 2, 0, 0, 0, 4, 1, 2, 5, 4, 1, 6, 7, 4, 2, 4, 6, 7, 7, 0, 4, 0, 4, 4, 5, 4, 4, 0, 6, 5, 2, 0, 6, 0, 0, 3,
      5, 3, 3, 5, 4, 1, 0, 3, 2, 0, 6, 6, 6, 4, 6, 6, 2, 6, 7, 6, 2, 2, 6, 1, 0, 4, 7, 2, 1, 4, 6, 2]
    max_tokens: 1
    at_ms: 5161
  - prompt_token_ids: [0, 6, 0, 3, 3, 6, 1, 6, 6, 6, 4, 6, 2, 0, 4, 5, 2, 5, 5, 5, 1, 7, 3, 3, 4, 1, 5, 4, 7, 6,
      1, 0, 3, 5, 4, 7, 6, 1, 0, 3, 4, 7, 6, 1, 0, 3, 2, 1, 0, 3, 2, 5, 4, 7, 6, 1, 0, 3, 2, 7, 6, 0, 3, 2, 5, 3,
      2, 5, 4, 7, 6, 1, 7, 6, 1, 0, 3, 2, 5, 4, 7, 6, 5, 2, 5, 2, 5, 2, 5, 2, 5, 4, 7, 6, 1, 5, 2, 5, 4, 7, 6, 1,
      0, 4, 1, 0, 3, 2, 5, 4, 7, 6, 1, 4, 7, 3, 2, 5, 4, 6, 1, 0, 3, 2, 5, 4, 7, 6, 1, 0, 2, 5, 4, 7, 6, 1, 0, 1,
      0, 3, 6, 1, 0, 3, 2, 5, 4, 7, 6, 1, 0, 0, 3, 2, 5, 4, 7, 6, 1, 0, 3, 4, 7, 7, 6, 1, 0, 3, 3, 2, 5, 4, 7, 6,
      1, 0, 3, 3, 2, 5, 4, 7, 6, 1, 0, 3, 2, 6, 1, 0, 3, 2, 5, 4, 7, 6, 6, 1, 0, 3, 2, 5, 1, 0, 3, 2, 5, 4, 7, 6,
      5, 1, 0, 3, 2, 5, 4, 0, 3, 2, 5, 4, 7, 6, 1, 4, 7, 6, 1, 5, 4, 6, 1, 0, 3, 2, 5, 4, 5, 4, 6, 1, 0, 1, 0, 1,
      0, 2, 5, 4, 7, 6, 1, 0, 1, 0, 1, 0, 1, 0, 2, 5, 4, 7, 0, 1, 0, 1, 0, 3, 6, 1, 0, 3, 2, 5, 4, 7, 6, 1, 0, 3,
      4, 7, 7, 6, 1, 0, 3, 3, 2, 5, 4, 7, 6, 1, 0, 3, 3, 2, 5, 4, 7, 6, 6, 0, 3, 2, 6, 1, 0, 3, 1, 0]
    max_tokens: 3
    at_ms: 5561
  - prompt_token_ids: [0, 6, 0, 3, 3, 6, 1, 6, 6, 6, 4, 6, 2, 0, 4, 5, 2, 5, 5, 5, 1, 7, 3, 3, 4, 1, 5, 6, 1, 7,
      5, 0, 4, 0, 3]
    max_tokens: 5
    at_ms: 5711
faults:
- {kind: stall, when: handoff, request: 2, target: transfer}
cost:
  prefill_ms: [1, 0, 0]
  decode_ms: [20, 0, 0]
  link_gbps: 3.0
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: NixlConnector, kv_role: kv_producer}
        - kv_connector: OffloadingConnector
          kv_connector_extra_config: {cpu_bytes_to_use: 262144, offload_prompt_only: false}
          kv_role: kv_both
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: NixlConnector, kv_role: kv_consumer}
        - kv_connector: OffloadingConnector
          kv_connector_extra_config: {cpu_bytes_to_use: 262144, offload_prompt_only: false}
          kv_role: kv_both
