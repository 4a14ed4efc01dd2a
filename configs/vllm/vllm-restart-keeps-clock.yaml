version: 2
fails:
  title: After prefill restarts, NIXL declines every read because of the old worker's clock
  severity: slow
  finding: reuse/unexplained-recompute
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    NIXL pull, and a prefill worker that comes back under its `engine_id` on a host whose monotonic clock is
    behind, as after a reboot.
  conditions: [NixlConnector, keeps_engine_id, 'fault:kill']
  cause: >-
    Decode keeps the old worker's clock offset, so every new lease seems to have run out
    (`nixl/pull_worker.py:143`). It declines each read, and only a read that fails would make it shake hands
    again. No output is wrong.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 0.5}
vllm:
  keeps_engine_id: true
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 4, 3, 3, 5]
    max_tokens: 2
    at_ms: 0
  - prompt_token_ids: [2, 4, 1, 1, 2, 0]
    max_tokens: 2
    at_ms: 400
  - prompt_token_ids: [5, 3, 0, 2, 2, 1]
    max_tokens: 2
    at_ms: 800
faults:
- {kind: kill, when: decode, request: 0, worker: prefill}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
