version: 2
fails:
  title: After a synchronous load fails, the recompute runs at the wrong positions
  severity: wrong-kv
  finding: content/block-missing
  releases: ['0.31', '0.33', '0.34', '0.35']
  fixed_in: '0.36'
  needs: A synchronous load that fails, as MoRIIO's read can, and `recompute`.
  conditions:
  - fault:transfer_fail|fault:library_error|fault:library_refusal|fault:kill|fault:disconnect
  - on_failure=recompute
  - read_mode|sync_load_budget_bytes|synchronous
  cause: >-
    The scheduler takes the request back to its last valid token. The runner changes only the host's count of
    computed tokens (`v1/worker/gpu/model_runner.py:1384`), and takes positions from the device's.
  lines_of: '0.35'
  threads:
  - https://github.com/vllm-project/vllm/issues/49250
  - https://github.com/vllm-project/vllm/pull/49252
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: recompute, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 4}
faults:
- {kind: transfer_fail, when: loading, request: 0}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
