version: 2
fails:
  title: A cache reset that preempts kills an engine that returns routed experts
  severity: crash
  finding: crash/AssertionError-in-worker.begin_step
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: >-
    Routed experts, a KV connector, and a reset with `reset_running_requests` while a step is in flight.
  conditions: [experts, 'fault:reset']
  cause: >-
    The reset preempts the request and then fails (`scheduler.py:3517`), so the expert store is not reset. The
    next step both ends and runs the request, and an assertion kills the engine
    (`distributed/aux_output_connector/worker.py:350`).
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-moe
groups:
- {kind: full}
capture_experts: true
workers: {colocated: 1}
engine: {block_size: 4, blocks: 4}
offload: {blocks: 16}
workload:
  requests:
  - prompt_token_ids: [3]
    max_tokens: 2
faults:
- {kind: reset, when: prefill, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
