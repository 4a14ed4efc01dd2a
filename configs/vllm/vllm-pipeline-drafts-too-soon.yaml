version: 2
fails:
  title: With pipeline stages and no asynchronous scheduling, drafts crash the engine
  severity: crash
  finding: crash/AssertionError-in-model_runner.prepare_inputs
  releases: ['0.36']
  needs: Pipeline stages, drafts, and `--no-async-scheduling`. It needs no fault.
  conditions: [pipeline_parallel_size, drafts]
  cause: >-
    A request's drafts are scheduled before the token that they follow has come back from the last stage, and
    an assertion on the number of query rows fails (`v1/worker/gpu/model_runner.py:1591`).
  lines_of: '0.36'
seed: 31
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 2, blocks: 43, steps_in_flight: 1, draft_tokens: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  args:
    colocated: {pipeline_parallel_size: 2}
