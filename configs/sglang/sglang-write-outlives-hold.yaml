version: 2
fails:
  title: A write that stalls for over 30 s lands in pages that decode has freed
  severity: other-request-kv
  finding: race/write-outlives-hold
  releases: ['1.0']
  needs: An abort or a timeout, and a write that then stalls for over 30 s.
  conditions: [fault]
  cause: >-
    After an abort, decode holds the pages until prefill confirms that it has stopped, but for 30 s at most.
    SGLang notes this in `resolve_deferred_releases` (`decode.py:4158`). A late write gets this id only if
    decode did hold the pages until that deadline. Any other is `race/write-into-freed-page`.
  documented_limit: true
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 8}
workload:
  requests:
  - prompt_token_ids: [2, 0, 2, 3, 3, 2, 2, 1, 4]
    max_tokens: 2
faults:
- {kind: stall, when: prefill, request: 0, target: transfer, ms: 100000}
- {kind: abort, at_ms: 1000, request: 0}
