# On four GPUs, does splitting prefill from decode beat colocating them? Run with `kvrig sweep`.
runtime: sim
model: tiny-dense
checks: false
engine: {blocks: 8192, max_batched_tokens: 2048, max_seqs: 128}
workload:
  synthetic: {requests: 600, prompt_tokens: [512, 1536], output_tokens: [16, 48], rate: 8}
slo: {ttft_ms: 600, tpot_ms: 40, attainment: 0.9}
repeats: 3
sweep:
  workers: [{colocated: 4}, {prefill: 2, decode: 2}]
  slo.tpot_ms: [30, 100]
