version: 2
fails:
  title: LMCache's in-process connector loads less than it promised a preempted request
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['0.31', '0.33']
  needs: >-
    LMCache's in-process connector with `save_decode_cache`, vLLM's V2 model runner, and a request that is
    preempted once it has stored output.
  conditions: [LMCacheConnectorV1Dynamic, lmcache.save_decode_cache]
  cause: >-
    The V2 runner gets a resumed request as a new one, for which LMCache takes only the prompt's tokens
    (`RequestTracker.from_new_request`). It loads those chunks, though it promised the output's too.
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: LMCacheConnectorV1Dynamic
      kv_connector_module_path: lmcache.integration.vllm.lmcache_connector_v1
      kv_role: kv_both
      kv_connector_extra_config: {lmcache.save_decode_cache: true}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7], max_tokens: 8}
faults:
- {kind: reset, when: decode, request: 0, after: 4}
