version: 2
fails:
  title: Workers with unequal numbers of ranks share keys in Mooncake's store, and their loads fail
  severity: failed-request
  finding: outcome/unexplained-failure-after-load
  other_ids: [outcome/unexplained-failure-in-queue]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Mooncake's store on workers of two tensor-parallel sizes, with no `store_tp_size`, and a prompt that both
    have seen. It needs no fault.
  conditions: [MooncakeStoreConnector, ranks]
  cause: >-
    A key names its rank, but not how many ranks there are (`mooncake_store/layout.py:89`). So a look-up finds
    an object that holds another number of heads, and the load of it fails.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
ranks: {decode: 2}
engine: {block_size: 2, blocks: 6, steps_in_flight: 1}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [6, 7]
    max_tokens: 1
  - prompt_token_ids: [1, 5, 7, 3, 2, 5, 2, 6, 4]
    max_tokens: 3
  - prompt_token_ids: [6, 7, 5]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: MooncakeStoreConnector, kv_role: kv_both}
        - {kv_connector: NixlConnector, kv_role: kv_producer}
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: MooncakeStoreConnector, kv_role: kv_both}
        - {kv_connector: NixlConnector, kv_role: kv_consumer}
