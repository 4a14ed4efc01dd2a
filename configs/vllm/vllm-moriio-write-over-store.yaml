version: 2
fails:
  title: MoRIIO writes into a block that Offloading is still storing
  severity: other-request-kv
  finding: race/load-over-store
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: >-
    MoRIIO's write mode, with Offloading on decode, and blocks that are reused at once. It needs no fault.
  conditions: [MoRIIOConnector, '!read_mode', OffloadingConnector]
  cause: >-
    The scheduler half asks prefill to write as soon as it has the blocks (`moriio_connector.py:1410`). The
    worker has not yet flushed the stores that read them, so the tier can keep the new request's KV as the old
    one's.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
        - {kv_connector: OffloadingConnector, kv_role: kv_both, kv_connector_extra_config: {cpu_bytes_to_use: 262144}}
engine: {block_size: 4, blocks: 3, max_seqs: 4, max_batched_tokens: 16}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 1}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6], max_tokens: 1}
cost: {prefill_ms: [1, 0, 0], decode_ms: [1, 0, 0], latency_ms: 1, kv_bytes_per_token: 250000000, link_gbps: 1000}
