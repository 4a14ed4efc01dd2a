version: 2
fails:
  title: A block is zeroed for its next owner before Offloading has stored it
  severity: wrong-kv
  finding: race/compute-over-store
  releases: ['0.31', '0.33', '0.34', '0.35']
  fixed_in: '0.36'
  needs: >-
    Offloading, model runner 2, a block that is reused at once, and a model whose new blocks vLLM zeroes. That
    is every Mamba hybrid, and any model with KV in mixed precision. It needs no fault.
  conditions: [OffloadingConnector, mixed_precision|mamba]
  cause: >-
    The runner zeroes a step's new blocks (`v1/worker/gpu/model_runner.py:1401`) before it flushes the stores
    that read them (`handle_preemptions`, in `v1/worker/gpu/kv_connector.py`). The tier then serves zeros.
  lines_of: '0.35'
runtime: sim
subject: vllm
vllm: {mixed_precision: true}
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 9}
workers: {colocated: 1}
engine: {block_size: 2, blocks: 10}
transfer: {lease_s: 0.5}
offload: {blocks: 32}
workload:
  requests:
  - prompt_token_ids: [3, 3, 2, 3]
    max_tokens: 1
    at_ms: 5
  - prompt_token_ids: [1]
    max_tokens: 3
    at_ms: 5
  - prompt_token_ids: [7, 2]
    max_tokens: 2
    at_ms: 5
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
