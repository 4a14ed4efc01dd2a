# Clamps a last store to the computed tokens after an abort, but not after an error.
# It fails the `publish` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 36, max_batched_tokens: 4, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
offload: {blocks: 16}
workload:
  requests:
  - prompt_token_ids: [3, 2, 6, 7, 1, 0]
    max_tokens: 1
faults:
- {kind: error, when: prefill, request: 0}
bugs: [offload-partial-on-error]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
