# vLLM's Mooncake connector with which decode reads the prefill worker's blocks. It needs vLLM 0.36.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
workers: {prefill: 1, decode: 1}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakePullConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakePullConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 24, max_seqs: 4, max_batched_tokens: 64}
transfer: {lease_s: 0.5}
workload:
  synthetic: {requests: 16, prompt_tokens: [2, 12], output_tokens: [2, 4], prefix_tokens: 24, prefixes: 4}
  concurrency: 2
faults:
- {kind: abort, when: handoff, rate: 0.3}
- {kind: transfer_fail, rate: 0.5}
search:
  vary: [layout, groups, pool, policies, workload, faults, timing, proxy, options]
