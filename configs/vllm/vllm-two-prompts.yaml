version: 2
fails:
  title: With NIXL, the second prompt of a call is answered from the first one's KV
  severity: other-request-kv
  finding: content/handoff-of-another-prompt
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL pull, and two prompts in one call. It needs no fault.
  conditions: [NixlConnector, prompts]
  cause: >-
    The response has only the first prompt's hand-off (`entrypoints/openai/completion/serving.py:888`). Decode
    gives it to every prompt, so the second is answered from the first one's KV.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompts: [[1, 2, 3], [4, 5, 6]]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
