# Frees a finished request's state at once, so a step planned ahead overwrites what a load puts there.
# It fails the `race` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: recurrent}
engine: {block_size: 4, blocks: 25, max_seqs: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [7, 1, 7, 1, 6, 3, 0, 2, 7, 3, 3, 1]
    max_tokens: 3
    stop_token_ids: [3]
  - prompt_token_ids: [4]
    max_tokens: 2
bugs: [late-step-over-loaded-state]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
