version: 2
fails:
  title: Loads into a sliding window fill the pool, and none of them can run
  severity: hang
  finding: progress/stuck-after-load
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: >-
    Loads that stop short of the prompt's end, a prompt longer than a window, and a full pool. It needs no
    fault.
  conditions:
  - NixlConnector|NixlPushConnector|MooncakeConnector|MooncakePullConnector|MoRIIOConnector
  - window|private-window
  cause: >-
    A load's reservation compares the window's cap with its table's length, null blocks included
    (`v1/core/single_type_kv_cache_manager.py:335`), so it is nothing. Loads that each need one more block
    then fill the pool. Fixing `vllm-window-hole` by holding back a token would make this common.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}, {kind: private_window, window: 4}]
workers: {prefill: 2, decode: 1}
engine: {block_size: 4, blocks: 11, max_batched_tokens: 4, steps_in_flight: 1}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 2, 4, 6, 1, 3, 5, 7, 2, 5], max_tokens: 1}
  - {prompt_token_ids: [1, 6, 3, 0, 5, 2, 7, 5, 3, 1, 6, 4, 2, 0, 7, 6, 5], max_tokens: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1, link_gbps: 0.001}
