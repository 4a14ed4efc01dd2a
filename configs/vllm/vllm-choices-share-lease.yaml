version: 2
fails:
  title: With NIXL and `n` above 1, a later choice reads another request's KV
  severity: other-request-kv
  finding: content/handoff-of-another-choice
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL pull, `n` above 1, and a decode worker that is short of room. It needs no fault.
  conditions: [NixlConnector, choices]
  cause: >-
    Every choice gets the same hand-off (`v1/engine/parallel_sampling.py`). The first read releases it, and a
    later choice reads blocks that prefill has given to another request. MoRIIO has the same trouble.
  threads: ['https://github.com/vllm-project/vllm/pull/38900']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [2, 7, 1, 5, 6, 4, 6, 5, 1, 1, 3, 3, 6, 2, 1, 7, 4, 5]
    max_tokens: 1
    n: 2
  - prompt_token_ids: [3, 3, 1, 5, 2, 3, 2, 2, 4]
    max_tokens: 1
cost:
  prefill_ms: [4, 0, 0]
  decode_ms: [20, 0, 0]
  link_gbps: 0.002
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
