# Runs the last prompt token again after a hand-off, on a state that already holds it.
# It fails the `content` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: recurrent}
engine: {block_size: 3, blocks: 14, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [4, 7]
    max_tokens: 2
bugs: [state-replays-last-token]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
