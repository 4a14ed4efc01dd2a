version: 2
fails:
  title: With Mooncake, decode legs that are sent twice hold up other requests' transfers
  severity: slow
  finding: progress/unexplained-wait
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Mooncake, and enough decode legs that are sent again to take all of prefill's sender tasks. There are two
    for each of `num_workers`, and each decode rank's pull takes one. A service mesh sends legs again.
  conditions: [MooncakeConnector, 'fault:retry']
  cause: >-
    A pull for a transfer that has ended looks like one that has yet to be prefilled
    (`mooncake_connector.py:3085`). It holds its sender task until the timeout, and other pulls queue behind it.
  lines_of: '0.36'
seed: 601
runtime: sim
subject: vllm
groups:
- {kind: window, window: 4}
ranks: {decode: 2}
engine: {block_size: 3, blocks: 4, max_batched_tokens: 4}
transfer: {lease_s: 0.5}
proxy: {like: careful, dispatch: together}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
  - prompt_token_ids: [7]
    max_tokens: 1
  - prompt_token_ids: [7, 1, 6]
    max_tokens: 1
  - prompt_token_ids: [5]
    max_tokens: 1
  concurrency: 3
faults:
- {kind: retry, when: loading, request: 0}
cost:
  prefill_ms: [4.0, 0.0, 0.0]
  decode_ms: [1.0, 0.0, 0.0]
  link_gbps: 0.001
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MooncakeConnector
      kv_role: kv_producer
      kv_connector_extra_config: {num_workers: 1}
    decode:
      kv_connector: MooncakeConnector
      kv_role: kv_consumer
      kv_connector_extra_config: {num_workers: 1}
