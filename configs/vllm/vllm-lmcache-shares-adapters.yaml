version: 2
fails:
  title: LMCache's in-process connector shares KV between LoRA adapters and between cache salts
  severity: other-request-kv
  finding: content/wrong-restore
  releases: ['0.31', '0.33']
  needs: >-
    LMCache's in-process connector, and one prompt under two LoRA adapters, or two cache salts. It needs no
    fault.
  conditions: [LMCacheConnectorV1Dynamic, adapters|salts]
  cause: >-
    A chunk's key has neither the adapter nor the salt (`inprocess/v1/token_database.py`), so one request gets
    the other's KV.
  threads: ['https://github.com/LMCache/LMCache/issues/2961']
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 8, prefix_cache: false}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: LMCacheConnectorV1Dynamic
      kv_connector_module_path: lmcache.integration.vllm.lmcache_connector_v1
      kv_role: kv_both
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 1], max_tokens: 1, adapter: a}
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 1], max_tokens: 1, adapter: b, at_ms: 500}
