version: 2
fails:
  title: With its experimental radix cache and the `host_pool` backup, decode never unlocks cached pages
  severity: leak
  finding: leak/locked-slots
  releases: ['1.0']
  needs: >-
    `disaggregation_decode_retraction_backup: host_pool`, and decode's radix cache. That cache is off by
    default, and SGLang calls its flag, `--disaggregation-decode-enable-radix-cache`, experimental. It needs
    no fault.
  conditions: [disaggregation_decode_enable_radix_cache, disaggregation_decode_retraction_backup=host_pool]
  cause: >-
    The `host_pool` backup gives the radix cache a host tier (`mem_cache/registry.py:233`), which locks each
    page while it is written through. The loop takes in the end of those writes only with
    `enable_hierarchical_cache` (`decode.py:4717`), so the pool fills with locked pages and requests time out.
    The fix is, without that option, to keep the cache from backing pages up. Polling for the writes is not
    enough: a later hit on the host then trips the assertion at `decode_hicache_mixin.py:360`.
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 5}
workload:
  requests:
  - prompt_token_ids: [1, 5, 0, 3, 2, 4, 5, 3, 4, 7, 1, 4, 1]
    max_tokens: 4
  - prompt_token_ids: [4, 5, 0, 5, 7, 4, 7, 6, 2, 6, 6, 1, 0]
    max_tokens: 1
sglang:
  args:
    decode: {disaggregation_decode_enable_radix_cache: true, disaggregation_decode_retraction_backup: host_pool}
