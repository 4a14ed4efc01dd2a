version: 2
fails:
  title: Offloading crashes on a hit that the scheduler cuts back for a replayed window
  severity: crash
  finding: crash/AssertionError-in-manager._prepare_load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Offloading, a sliding window beside a `bounded_replay` one, and a prompt of whole blocks. It needs no
    fault.
  conditions: [OffloadingConnector, window, private-window]
  cause: >-
    The scheduler cuts the hit back to a block's edge after the look-up (`scheduler.py:1218`). The window
    there needs a chunk that was not looked up, and an assertion fails if the tier lacks it
    (`v1/kv_offload/cpu/manager.py:270`).
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}, {kind: window, window: 2}, {kind: private_window, window: 2}]
workers: {colocated: 1}
engine: {block_size: 2, blocks: 16, steps_in_flight: 1}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 262144}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 2], max_tokens: 1}
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0], max_tokens: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
