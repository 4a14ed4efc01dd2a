# A request caches what it loaded, only replays, and is then preempted by a reset.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: window, window: 6}
- {kind: private_window, window: 5}
- {kind: ring, window: 2}
workers: {colocated: 2}
engine: {block_size: 4, blocks: 9, max_batched_tokens: 5, max_seqs: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [3, 2, 2, 7, 7, 6, 4, 0, 0, 0, 6, 4, 0, 4, 3]
    max_tokens: 2
    at_ms: 36
  - prompt_token_ids: [3, 1, 4, 5, 3, 4, 6, 3, 1, 5, 3, 7, 4, 2, 7, 1, 1, 1, 6]
    max_tokens: 5
    at_ms: 42
    stop_token_ids: [7]
  - prompt_token_ids: [3, 1, 4, 5, 3, 4, 6, 3, 1, 5, 3, 7, 4, 2, 7, 1, 1, 1, 6, 1, 0, 3, 5, 4, 0, 1]
    max_tokens: 6
    at_ms: 92
  - prompt_token_ids: [3, 3, 4, 2, 3, 4, 1, 6, 3, 1, 2, 7, 2, 0, 6, 3, 7, 5, 3, 2, 0, 3, 7, 3, 5, 7]
    max_tokens: 1
    at_ms: 112
  - prompt_token_ids: [6, 5, 7, 4, 3, 5, 3, 4, 5, 6, 0, 6, 5, 1, 4, 5, 1, 5, 2, 3, 4, 7, 7, 6, 7, 5]
    max_tokens: 1
    at_ms: 132
  - prompt_token_ids: [3, 1, 4, 5, 3, 4, 6, 3, 1, 5, 3, 7, 4, 2, 7, 1, 1, 1, 6, 1, 0, 3, 5, 4, 0, 1]
    max_tokens: 6
    at_ms: 282
  - prompt_token_ids: [6, 4, 6, 2, 5, 7, 3, 7, 3, 6, 0, 3, 4, 5, 5, 7, 0, 7, 3, 1, 0, 1, 5, 7, 6, 5]
    max_tokens: 3
    at_ms: 1456.68
  passes: 2
faults:
- {kind: pause, when: queued, request: 0, worker: decode}
- {kind: reset, when: preempted, request: 1, ms: 1500.0}
- {kind: reset, when: preempted, request: 2, ms: 1500.0}
- {kind: reset, when: preempted, request: 3, ms: 1500.0}
- {kind: abort, when: recomputing, request: 1, ms: 2}
- {kind: abort, when: recomputing, request: 2, ms: 2}
cost:
  prefill_ms: [20, 0, 0]
  decode_ms: [4, 0, 0]
  link_gbps: 0.01
  latency_ms: 1
  turn_ms: 10
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_connector_extra_config: {cpu_bytes_to_use: 32768}
      kv_role: kv_both
