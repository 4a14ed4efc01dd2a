# Two vLLM workers that share a Mooncake store.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
workers: {colocated: 2}
vllm:
  kv_transfer_config:
    colocated: {kv_connector: MooncakeStoreConnector, kv_role: kv_both}
engine: {block_size: 4, blocks: 24, max_seqs: 4, max_batched_tokens: 64}
transfer: {lease_s: 0.5}
workload:
  synthetic: {requests: 24, prompt_tokens: [2, 12], output_tokens: [2, 4], prefix_tokens: 24, prefixes: 4}
  concurrency: 2
faults:
- {kind: abort, when: loading, rate: 0.4}
- {kind: transfer_fail, rate: 0.5}
search:
  vary: [groups, pool, policies, workload, faults, timing, options]
