version: 2
fails:
  title: A failed write to Offloading's file tier kills the engine
  severity: crash
  finding: crash/LibraryError-in-worker.write_block
  releases: ['0.35', '0.36']
  needs: >-
    `FSOffloadingSpec`, and a write that fails, as on a full disk, while a step waits to reuse its blocks.
  conditions: [OffloadingConnector, spec_name=FSOffloadingSpec]
  cause: >-
    `get_finished` logs a failed write and goes on, but `wait` raises it into the engine
    (`v1/kv_offload/fs/worker.py`).
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 3}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {spec_name: FSOffloadingSpec}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5], max_tokens: 1}
  - {prompt_token_ids: [7, 6, 5, 4, 3, 2, 1, 0, 1], max_tokens: 1}
faults:
- {kind: transfer_fail, when: prefill, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  link_gbps: 0.0006
