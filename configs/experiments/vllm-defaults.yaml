# vLLM's usual split, over NIXL, with no fault and no option changed. A hunt varies only what clients send.
version: 2
seed: 2  # it soon finds something, which keeps the demo short; other seeds can take several times as long
runtime: sim
subject: vllm
model: tiny-dense
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
search:
  vary: [workload]
