# vLLM's MultiConnector: NIXL between the workers, and an offload tier on each.
# `kvrig run vllm-multi` runs it with aborts and failed transfers; `kvrig hunt vllm-multi` searches.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 3}
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
          - kv_connector: OffloadingConnector
            kv_role: kv_both
            kv_connector_extra_config: {cpu_bytes_to_use: 262144}
          - {kv_connector: NixlConnector, kv_role: kv_producer}
    decode:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
          - kv_connector: SimpleCPUOffloadConnector
            kv_role: kv_both
            kv_connector_extra_config: {cpu_bytes_to_use: 32768}
          - {kv_connector: NixlConnector, kv_role: kv_consumer}
workload:
  synthetic: {requests: 24, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: abort, when: loading, rate: 0.2}
  - {kind: transfer_fail, rate: 0.2}
search:
  vary: [layout, groups, pool, policies, workload, faults, timing, proxy, options]
