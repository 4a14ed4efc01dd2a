# Each needs a feature of a deployment.
- name: nixl-larger-blocks-pair-from-the-wrong-end
  fixed_in: '0.34'
  config: vllm-nixl
  bug: Where decode's blocks are larger, a request with a local hit pairs its blocks with prefill's by their count and not their position, so KV lands in the wrong slots.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/base_worker.py
    old: "        end = None\n        if num_tokens is not None:\n"
    new: "        if ratio > 1:\n            n = min(len(local), len(remote))\n            return list(map(int, local[:n])), remote[len(remote) - n :].tolist(), range(n)\n        end = None\n        if num_tokens is not None:\n"
- name: offload-copies-a-head-major-page-whole
  fixed_in: '0.35'
  config: vllm-offloading
  bug: With heads outside blocks, offloading copies a page as if it were contiguous, and so takes the next block's first head for the second.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/offloading/worker.py
    old: 'if block_stride_bytes < page:'
    new: 'if False:'
- name: partial-hit-copies-a-block-before-its-step
  fixed_in: '0.36'
  config: vllm-partial-hits
  bug: A hit that ends inside a block that the same step fills is copied before that step has run.
  edits:
  - file: v1/core/single_type_kv_cache_manager.py
    old: ') and self.block_pool.is_block_unmaterialized(new_computed_blocks[-1])'
    new: ') and False'
  - file: v1/core/single_type_kv_cache_manager.py
    old: 'assert not self.block_pool.is_block_unmaterialized(source_block), ('
    new: 'assert True, ('
  - file: v1/core/kv_cache_coordinator.py
    old: 'and block_pool.is_block_unmaterialized(blks[-1])'
    new: 'and False'
