version: 2
fails:
  title: In Mooncake's layerwise mode, a pull of no blocks fails other loads that are still running
  severity: wrong-kv
  finding: race/forward-beside-own-load
  releases: ['0.36']
  needs: >-
    Mooncake with `transfer_mode: layerwise`, and a request that loads nothing in one pull with another. Such
    a request is one that was aborted, or one under routed experts, which needs no fault.
  conditions: [MooncakeConnector, transfer_mode=layerwise, 'experts|fault:abort']
  cause: >-
    The check of which layers came indexes that request's empty list of blocks (`mooncake_connector.py:5077`).
    The `IndexError` fails every load of the pull, while the other request's write still runs.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-moe
groups:
- {kind: full}
engine: {block_size: 2, blocks: 7, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, cancels: false}
capture_experts: true
workload:
  requests:
  - prompt_token_ids: [4, 0, 0, 2, 4]
    max_tokens: 1
  - prompt_token_ids: [2, 0, 1, 6, 7, 2, 1, 7, 3]
    max_tokens: 3
  - prompt_token_ids: [3, 4]
    max_tokens: 1
    wants_experts: false
cost:
  prefill_ms: [4, 0, 0]
  decode_ms: [20, 0, 0]
  link_gbps: 0.009
  latency_ms: 5
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MooncakeConnector
      kv_role: kv_producer
      kv_connector_extra_config: {transfer_mode: layerwise}
    decode:
      kv_connector: MooncakeConnector
      kv_role: kv_consumer
      kv_connector_extra_config: {transfer_mode: layerwise}
