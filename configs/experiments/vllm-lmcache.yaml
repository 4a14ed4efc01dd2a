# Two vLLM workers that share an LMCache server. It needs the `lmcache` package, and vLLM 0.33.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
workers: {colocated: 2}
vllm:
  kv_transfer_config:
    colocated: {kv_connector: LMCacheMPConnector, kv_role: kv_both}
engine: {block_size: 4, blocks: 24, max_seqs: 4, max_batched_tokens: 64}
transfer: {lease_s: 0.5}
workload:
  synthetic: {requests: 16, prompt_tokens: [2, 12], output_tokens: [2, 4], prefix_tokens: 24, prefixes: 4}
  concurrency: 2
faults:
- {kind: abort, when: decode, rate: 0.3}  # at `loading` it crashes: see vllm-lmcache-abort-in-load
- {kind: transfer_fail, rate: 0.2}
search:
  vary: [pool, policies, workload, faults, timing]
