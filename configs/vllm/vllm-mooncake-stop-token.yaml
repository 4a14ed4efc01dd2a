version: 2
fails:
  title: Mooncake hands nothing off when the first token is a stop token
  severity: failed-request
  finding: outcome/unexplained-failure-in-queue
  other_ids: [reuse/unexplained-recompute]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: Mooncake, and a prompt whose first token is a stop token. It needs no fault.
  conditions: [MooncakeConnector|MooncakePullConnector, stop-token]
  cause: >-
    Only a request that ends by length is handed off (`mooncake_connector.py:1364`). Here nothing is sent, and
    the load fails after eight minutes, or at once with `MooncakePullConnector`. Under `recompute`, decode
    computes the prompt itself. NIXL accepts both endings.
  lines_of: '0.35'
  threads: ['https://github.com/vllm-project/vllm/pull/46008']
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
