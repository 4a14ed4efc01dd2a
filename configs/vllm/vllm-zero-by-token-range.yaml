version: 2
fails:
  title: A window's block is zeroed while NIXL loads it
  severity: wrong-kv
  finding: race/load-beside-own-zero
  releases: ['0.31']
  fixed_in: '0.33'
  needs: NIXL, mixed precision, a `bounded_replay` window and a local prefix hit. It needs no fault.
  conditions: [NixlConnector, mixed_precision, private-window]
  cause: >-
    Blocks are exempt from zeroing by the loaded token range (0.31's `scheduler.py:1280`). A window that had
    no hit also loads blocks before that range, and they are zeroed under the load. 0.31 then replays that
    window, so the repro shows the race and no wrong read. The fix is `skip_zeroing_group_ids` (0.33's
    `scheduler.py:1443`).
  threads: ['https://github.com/vllm-project/vllm/pull/59504']
runtime: sim
subject: vllm
vllm: {mixed_precision: true}
model: tiny-dense
groups:
- {kind: full}
- {kind: private_window, window: 8}
engine: {block_size: 4, blocks: 24, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
    max_tokens: 1
  - prompt_token_ids: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
