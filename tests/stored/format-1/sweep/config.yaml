version: 1
seed: 3
runtime: sim
subject: builtin
vllm:
  model_runner: 2
  mixed_precision: false
  extra_config: {}
  allow_untested: false
model: tiny-moe
dtype: float32
device: auto
workers: {prefill: 1, decode: 1}
placement: {roles: any, share_gpu: false}
engine: {block_size: 4, blocks: 64, max_batched_tokens: 8, max_seqs: 64, steps_in_flight: 2, prefix_cache: true,
  draft_tokens: 1}
transfer: {mode: pull, transport: auto, on_failure: recompute, lease_s: 5.0}
offload: {blocks: 16, synchronous: false, first: false}
capture_experts: true
checks: true
workload:
  synthetic:
    requests: 3
    prompt_tokens: [9, 14]
    output_tokens: 3
    prefix_tokens: 8
    prefixes: 1
  ignore_eos: false
  concurrency: 2
  passes: 1
  burstiness: 1
  time_scale: 1
  length_scale: 1
  think_s: 10
  temperature: 0
  top_p: 1
faults:
- {kind: abort, when: loading, request: 1}
bugs: []
parts: []
cost:
  prefill_ms: [18, 0.1, 0]
  decode_ms: [20, 0.0006, 0.04]
  curve: []
  link_gbps: 200
  latency_ms: 0.1
  turn_ms: 0
slo: {ttft_ms: 400.0, tpot_ms: 40.0}
search:
  vary: [workload, faults, timing]
sweep:
  engine.max_seqs: [1, 2]
repeats: 2
