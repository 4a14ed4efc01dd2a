# A request that was preempted loads from a store long after its hand-off, which is no wait for prefill.
version: 2
seed: 31
runtime: sim
subject: vllm
model: tiny-mla
ranks: {prefill: 2}
engine: {block_size: 2, blocks: 10, max_batched_tokens: 3, max_seqs: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [5, 5, 4]
    max_tokens: 2
    at_ms: 10
    stop_token_ids: [6]
  - prompt_token_ids: [5, 3]
    max_tokens: 4
    at_ms: 46
  - prompt_token_ids: [0, 2, 1, 2, 5, 2, 7, 1, 1, 5]
    max_tokens: 9
    at_ms: 134
  - prompt_token_ids: [0, 2, 1, 2, 5, 2, 4, 2]
    max_tokens: 2
    at_ms: 171
  - prompt_token_ids: [2, 6, 0, 3, 3, 6, 4, 6, 1, 5]
    max_tokens: 1
    at_ms: 171
  - prompt_token_ids: [5, 4, 5, 2, 4, 7, 3, 3, 0, 0]
    max_tokens: 1
    at_ms: 171
  - prompt_token_ids: [0, 2, 1, 2, 5, 2, 4, 2]
    max_tokens: 2
    at_ms: 171
  - prompt_token_ids: [5, 5, 4, 7, 6, 4, 5, 5]
    max_tokens: 2
    at_ms: 610
    stop_token_ids: [6]
  - prompt_token_ids: [0, 2, 1, 2, 5, 2, 4, 2, 5, 4, 1, 0]
    max_tokens: 2
    at_ms: 471
faults:
- {kind: transfer_fail, when: queued, request: 7, rank: 1, ms: 2}
- {kind: library_delay, when: queued, request: 7, target: poll, worker: decode}
cost:
  prefill_ms: [20, 0, 0]
  decode_ms: [20, 0, 0]
  link_gbps: 0.01
  delays:
  - {message: peer_died, request: 6, ms: 700.0}
vllm:
  args:
    prefill: {decode_context_parallel_size: 2}
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - kv_connector: MooncakeStoreConnector
          kv_connector_extra_config: {lookup_async: true}
          kv_role: kv_both
        - kv_connector: NixlConnector
          kv_connector_extra_config: {bidirectional_kv_xfer: true, kv_recompute_threshold: 4}
          kv_role: kv_producer
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - kv_connector: MooncakeStoreConnector
          kv_connector_extra_config: {lookup_async: true}
          kv_role: kv_both
        - kv_connector: NixlConnector
          kv_connector_extra_config: {bidirectional_kv_xfer: true, kv_recompute_threshold: 4}
          kv_role: kv_consumer
  keeps_engine_id: true
