# A request that fails in mid-prompt offloads a block that it had only begun. See docs/vllm-findings.md.
version: 2
fails:
  finding: publish/stored-too-soon-at-cancel
  releases: ['0.31', '0.33']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: window, window: 6}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 8, max_batched_tokens: 4, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 16}
workload:
  requests:
  - prompt_token_ids: [1, 3, 1, 0, 5, 4, 6]
    max_tokens: 1
faults:
- {kind: error, when: prefill, request: 0, breaks_contract: true}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
