# LMCache's in-process connector gives one adapter's KV to another. See docs/vllm-findings.md.
version: 2
fails:
  finding: content/wrong-restore
  releases: ['0.31', '0.33']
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
