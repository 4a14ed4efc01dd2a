version: 2
fails:
  title: A copy that fails to launch ends SimpleCPUOffload's only copy thread
  severity: crash
  finding: crash/LibraryError-in-cuda_mem_ops.copy_blocks
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: SimpleCPUOffload, and a copy that fails to launch, which a hunt does not draw.
  conditions: [SimpleCPUOffloadConnector, 'fault:library_error']
  cause: >-
    Nothing catches the error in the one thread that launches copies
    (`v1/simple_kv_offload/copy_backend.py:124`). The engine lives on, and no later store or load ends.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0, 1, 2, 3, 4, 5]
    max_tokens: 2
faults:
- {kind: library_error, target: stream, when: queued, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: SimpleCPUOffloadConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 65536}
