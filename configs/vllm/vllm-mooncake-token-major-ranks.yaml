version: 2
fails:
  title: Mooncake scrambles a token-major cache between workers with unequal numbers of ranks
  severity: wrong-kv
  finding: content/wrong-push
  other_ids: [content/loaded-after-lease-ended]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Mooncake, `VLLM_KV_CACHE_LAYOUT=LBNHC` (or `NHD`), and another tensor-parallel size on decode than on
    prefill. It needs no fault.
  conditions: [MooncakeConnector, ranks, VLLM_KV_CACHE_LAYOUT=LBNHC]
  cause: >-
    The connector takes a rank's heads as one run of bytes in each block (`mooncake_connector.py:334`), which
    holds only for a head-major layout. It asks for that layout (`:1693`), but the variable overrules it, and
    nothing checks.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
ranks: {decode: 2}
engine: {block_size: 16, blocks: 64}
workload:
  requests:
  - prompt_token_ids: [5, 7, 6, 4, 2]
    max_tokens: 1
vllm:
  args:
    all: {VLLM_KV_CACHE_LAYOUT: LBNHC}
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
