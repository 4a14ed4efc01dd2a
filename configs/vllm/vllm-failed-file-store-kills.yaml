# A store to a file fails while a step waits for it, and the engine dies. See docs/vllm-findings.md.
version: 2
fails:
  finding: crash/LibraryError-in-worker.write_block
  releases: ['0.34', '0.35', '0.36']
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
