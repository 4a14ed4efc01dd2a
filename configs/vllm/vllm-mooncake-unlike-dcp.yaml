version: 2
fails:
  title: Mooncake copies the wrong positions when only one side has decode context parallelism
  severity: wrong-kv
  finding: content/wrong-push
  releases: ['0.36']
  needs: Mooncake, and `decode_context_parallel_size` on one side only. It needs no fault.
  conditions: [MooncakeConnector, decode_context_parallel_size]
  cause: >-
    A worker tells its peer nothing of how it deals tokens out, and whole blocks are copied (0.36's
    `mooncake_connector.py`). Decode then attends to the wrong positions, or the load fails for too few
    blocks. NIXL and MoRIIO convert or refuse. Every hand-off goes wrong, so a hunt does not draw it.
runtime: sim
subject: vllm
model: tiny-mla
ranks: {prefill: 1, decode: 2}
engine: {block_size: 4, blocks: 12}
vllm:
  args:
    decode: {decode_context_parallel_size: 2}
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6], max_tokens: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
