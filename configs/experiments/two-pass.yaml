# Few-shot prompts, sent twice through a prefill and a decode worker of four ranks each.
# The second pass hits on the decode side, so its private window and ring lie below the loaded token range.
# To break it: --set 'bugs=[zero-by-token-range]'. The report then lists the second pass's wrong outputs.
version: 2
model: tiny-hybrid
ranks: {prefill: 4, decode: 4}
on_violation: continue
engine: {blocks: 1024}
workload:
  synthetic: {requests: 32, prefix_tokens: 192, prompt_tokens: [50, 90], output_tokens: 8}
  concurrency: 32
  passes: 2
faults:  # zeroing erases a load only if it waits behind other work, so make sure that some does
  - {kind: stall, when: handoff, worker: decode, rank: 1, rate: 0.25, ms: 200}
