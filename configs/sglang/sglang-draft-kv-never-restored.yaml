version: 2
fails:
  title: A retracted request loses its drafter's KV
  severity: wrong-kv
  finding: content/wrong-draft-kv
  releases: ['1.0']
  needs: >-
    Speculative decoding, and a retraction with the `cpu_tensor` backup, which is the default with MLA. It
    needs no fault.
  conditions: [drafts]
  cause: >-
    The `cpu_tensor` backup copies only the model's pool (`offload_kv_cache`, `managers/req.py:1583`). The
    request resumes in other slots, where the draft pool holds their last tenant's KV, and its drafter attends
    to that until the request ends. SGLang chooses this backup by itself with MLA, with decode's radix cache
    and with priorities (`resolve_decode_retraction_backup`, `mem_cache/kv_cache_builder.py:265`). To fix it,
    back up and restore the draft pool at the same slots.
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
