# How should four GPUs be divided between prefill and decode? Run with `kvrig sweep`.
runtime: sim
model: tiny-dense
checks: false
engine: {blocks: 8192, max_batched_tokens: 2048, max_seqs: 16}
workload:
  synthetic: {requests: 300, prompt_tokens: [512, 1536], output_tokens: [32, 96]}
slo: {ttft_ms: 600, tpot_ms: 40}
repeats: 3
sweep:
  workers: [{prefill: 1, decode: 3}, {prefill: 2, decode: 2}, {prefill: 3, decode: 1}]
  workload.rate: [4, 8, 12, 16]
