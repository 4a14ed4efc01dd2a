# A load that is reported again, after its request has ended, kills the engine. See docs/vllm-findings.md.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 4, blocks: 6, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 3
faults:
- {kind: duplicate, when: decode, request: 0, target: completion, breaks_contract: true}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
