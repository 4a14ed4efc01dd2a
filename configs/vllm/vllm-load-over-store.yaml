version: 2
fails:
  title: Beside Offloading, another connector's load overwrites a block that is still being stored
  severity: other-request-kv
  finding: race/load-over-store
  releases: ['0.31', '0.36']
  needs: Offloading under `MultiConnector`, beside NIXL, Mooncake or Mooncake's store. It needs no fault.
  conditions:
  - OffloadingConnector
  - NixlConnector|NixlPushConnector|MooncakeConnector|MooncakePullConnector|MooncakeStoreConnector
  cause: >-
    The other connector's load lands in a block that a store still reads. 0.31 did not flush that store. 0.33
    to 0.35 do, and wait for it on the host. 0.36 makes only the compute stream wait (its
    `offloading/worker.py:278`), and those loads are on no stream.
runtime: sim
subject: vllm
vllm:
  extra_config: {offload_prompt_only: false}
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 4, blocks: 7, max_seqs: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
offload: {blocks: 32}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 9
  - prompt_token_ids: [5, 3, 1, 0, 5]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
