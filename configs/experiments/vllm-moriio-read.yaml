# vLLM's MoRIIO connector in read mode.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
workers: {prefill: 1, decode: 1}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer, kv_connector_extra_config: {read_mode: true}}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer, kv_connector_extra_config: {read_mode: true}}
engine: {block_size: 4, blocks: 24, max_seqs: 4, max_batched_tokens: 64, prefix_cache: false}  # or: vllm-moriio-read-over-cached
transfer: {on_failure: fail, lease_s: 0.5}  # or: vllm-recompute-not-rewound
workload:
  synthetic: {requests: 16, prompt_tokens: [2, 12], output_tokens: [2, 4], prefix_tokens: 24, prefixes: 4}
  concurrency: 2
faults:
- {kind: abort, when: loading, rate: 0.3}
- {kind: transfer_fail, rate: 0.5}
search:
  vary: [layout, groups, pool, policies, workload, faults, timing, proxy, options]
