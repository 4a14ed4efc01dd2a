# A retracted request's backup leaves out the draft pool, so its drafter reads other requests' KV afterwards.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: content/wrong-draft-kv
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-mla
engine: {block_size: 4, blocks: 8, steps_in_flight: 1, draft_tokens: 1}
transfer: {mode: push}
workload:
  requests:
  - prompt_token_ids: [0, 1, 2, 3, 4, 5]
    max_tokens: 20
  - prompt_token_ids: [7, 6, 5, 4, 3, 2]
    max_tokens: 20
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
