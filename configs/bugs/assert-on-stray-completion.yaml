# Dies on an unknown or repeated completion.
# It fails the `crash` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: window, window: 3}
engine: {block_size: 2, blocks: 12, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [2]
    max_tokens: 2
faults:
- {kind: duplicate, when: prefill, request: 0, target: completion}
bugs: [assert-on-stray-completion]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
