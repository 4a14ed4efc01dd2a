version: 2
fails:
  title: LMCache's worker keeps the id of every request
  severity: leak
  finding: leak/host-table-LMCacheMPWorkerAdapter._returned_finished
  releases: ['0.31', '0.33']
  needs: >-
    `LMCacheMPConnector`, and any request. It needs no fault.
  conditions: [LMCacheMPConnector]
  cause: >-
    Each id that is reported as sent goes into a set that nothing empties
    (`vllm_multi_process_adapter.py:2035`). So `kvrig run vllm-lmcache` ends with this finding too, and a hunt
    of that connector needs it in `--known`.
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 4, blocks: 8}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    colocated: {kv_connector: LMCacheMPConnector, kv_role: kv_both}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 1
  - prompt_token_ids: [2]
    max_tokens: 1
    at_ms: 500
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
