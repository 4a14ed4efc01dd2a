version: 2
fails:
  title: After a hit in a store, a replayed window can lack its oldest slot
  severity: wrong-kv
  finding: content/block-missing-after-load
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: >-
    A store that holds a whole prompt, and a `bounded_replay` window that is one token longer than a whole
    number of blocks. No model is known to have such a window. It needs no fault.
  conditions: [OffloadingConnector|SimpleCPUOffloadConnector|MooncakeStoreConnector, private-window]
  cause: >-
    The replay starts a whole window before the hit's end (`scheduler.py:4075`), but the blocks were chosen
    for the next token's window, which starts one slot later.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
- {kind: private_window, window: 3}
engine: {block_size: 2, blocks: 48, steps_in_flight: 1}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [3, 6, 6, 5, 6]
    max_tokens: 1
  - prompt_token_ids: [3, 6, 6, 5, 6]
    max_tokens: 1
  concurrency: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - kv_connector: OffloadingConnector
          kv_role: kv_both
          kv_connector_extra_config: {cpu_bytes_to_use: 16384}
        - {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
