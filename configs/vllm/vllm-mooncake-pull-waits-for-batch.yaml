version: 2
fails:
  title: Mooncake's pull connector holds a loaded request until the slowest of its batch is done
  severity: slow
  finding: progress/unexplained-wait
  releases: ['0.36']
  needs: >-
    `MooncakePullConnector`, both legs at once, and a short prompt that reaches decode together with one whose
    prefill is long. It needs no fault.
  conditions: [MooncakePullConnector, dispatch=together|dispatch=decode_first]
  cause: >-
    Each request is read as soon as it is ready, but all are reported when their batch ends
    (`mooncake_pull_connector.py:690`). The short one waits for the other's prefill, or for its timeout. No
    output is wrong.
  lines_of: '0.36'
runtime: sim
subject: vllm
groups:
- {kind: full}
engine: {block_size: 3, blocks: 6, max_batched_tokens: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
proxy: {like: careful, dispatch: together}
workload:
  requests:
  - prompt_token_ids: [6]
    max_tokens: 1
  - prompt_token_ids: [2, 3, 3, 1, 5, 2, 6]
    max_tokens: 1
cost:
  prefill_ms: [100.0, 0.0, 0.0]
  decode_ms: [20.0, 0.0, 0.0]
  link_gbps: 0.8
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakePullConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakePullConnector, kv_role: kv_consumer}
