# Never asks again for a completion, so a lost one leaves its request waiting.
# It fails the `progress` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: private_window, window: 3}
engine: {block_size: 3, blocks: 13, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0]
    max_tokens: 2
faults:
- {kind: drop, when: prefill, request: 0, target: completion}
bugs: [completion-sent-once]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
