# Decode gives up a load when its connection breaks, while prefill still writes. See docs/vllm-findings.md.
version: 2
fails:
  finding: race/forward-beside-own-load
  releases: ['0.35', '0.36']
seed: 5
runtime: sim
subject: vllm
groups:
- {kind: full}
engine: {block_size: 4, blocks: 3, max_batched_tokens: 5, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, dispatch: together}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
  - prompt_token_ids: [5, 7, 6, 4, 2]
    max_tokens: 1
  - prompt_token_ids: [5]
    max_tokens: 1
faults:
- {kind: disconnect, when: queued, request: 2}
cost:
  prefill_ms: [4.0, 0.0, 0.0]
  decode_ms: [4.0, 0.0, 0.0]
  link_gbps: 0.003
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
