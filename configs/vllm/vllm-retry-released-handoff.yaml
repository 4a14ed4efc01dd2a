version: 2
fails:
  title: NIXL reads another request's KV when the decode leg is sent twice
  severity: other-request-kv
  finding: content/loaded-after-lease-ended
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    NIXL pull, and a decode leg that is sent again with the same `kv_transfer_params`. smg 1.13 does so when
    decode's reply is lost. A service mesh does so behind any proxy. vllm-router and llm-d do not retry decode
    themselves.
  conditions: [NixlConnector, 'fault:retry']
  cause: >-
    The first attempt releases the lease, when its read ends or when it is aborted
    (`nixl/pull_worker.py:601`). The second reads the same blocks, which may be another request's by then; the
    check at `:190` knows only of time. MoRIIO has the same trouble.
  lines_of: '0.35'
  threads: ['https://github.com/vllm-project/vllm/issues/52234']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 2, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 1]  # so that the two workers have shaken hands
    max_tokens: 1
  - prompt_token_ids: [4, 2, 0, 5, 1, 1]
    max_tokens: 1
    at_ms: 200
  - prompt_token_ids: [7, 3, 5, 4, 6, 2]
    max_tokens: 1
    at_ms: 200
faults:
- {kind: retry, when: handoff, request: 1}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 5
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
