version: 2
fails:
  title: With MoRIIO, decode waits for ever for a write that failed
  severity: hang
  finding: progress/stuck-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's write mode, and a write that fails, times out or never comes.
  conditions:
  - MoRIIOConnector
  - '!read_mode'
  - fault:transfer_fail|fault:library_error|fault:library_refusal|fault:kill|fault:stall
  cause: Prefill frees its blocks and tells nobody (`moriio_engine.py:436`), and decode has no timeout.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
faults:
- {kind: transfer_fail, when: loading, request: 0}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
