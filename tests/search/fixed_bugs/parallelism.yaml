# One for a drafter, and one for each kind of parallelism. The search was written with these in view.
# With `set`, the config names the deployment, as its user's would.
- name: tp-push-skips-replicas
  fixed_in: '0.36'
  config: vllm-nixl-push
  bug: A push goes by the plan for a read, so of the decode ranks that hold the same KV head, only one is written.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/base_worker.py
    old: receiving=self._TRANSFER_MODE == "pull",
    new: receiving=True,
- name: dp-notify-ports-ignore-peer-tp
  fixed_in: '0.35'
  config: vllm-moriio-write
  bug: Decode works out a prefill engine's ports as if each engine had one rank, so it tells the wrong ranks where to write.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: _remote_dp_rank_for_port, tp_index, peer_tp_size
    new: _remote_dp_rank_for_port, tp_index, 1
- name: pp-offload-sized-by-own-stage
  fixed_in: '0.35'
  config: vllm-offloading
  set: ['vllm.args={all: {pipeline_parallel_size: 2}}']
  bug: The ranks share one region of host memory, and each stage lays it out by its own block size, so stages of unlike sizes overwrite one another.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/offloading/config.py
    old: = kv_cache_config.max_stage_bytes_per_block
    new: = kv_cache_config.kv_cache_tensors[0].size // kv_cache_config.num_blocks if kv_cache_config.kv_cache_tensors else kv_cache_config.pipeline_stages[0].bytes_per_block
  - file: v1/kv_offload/cpu/spec.py
    old: "engine_id=engine_id,\n                num_chunks=self.num_chunks,\n                rank=0,\n                kv_bytes_per_chunk=row_bytes,"
    new: "engine_id=self.config.engine_id,\n                num_chunks=self.num_chunks,\n                rank=0 if self.replicated_layout else self.config.parallel.rank,\n                kv_bytes_per_chunk=self.kv_bytes_per_chunk,"
  - file: v1/kv_offload/cpu/spec.py
    old: _all_workers_barrier if self.replicated_layout else None
    new: _all_workers_barrier
  - file: v1/kv_offload/cpu/spec.py
    old: private=not self.replicated_layout
    new: private=False
- name: pcp-later-ranks-never-report
  fixed_in: '0.36'
  config: vllm-nixl
  bug: Prefill-context ranks above 0 drop their reports that a request was sent, so prefill never frees its blocks.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/connector.py
    old: "pass them through.\n        return self.connector_worker.get_transfer_results()"
    new: "pass them through.\n        results = self.connector_worker.get_transfer_results()\n        if self.connector_worker.pcp_rank > 0 and not self.connector_worker.pcp_dcp_sharded:\n            results.finished_sending.clear()\n        return results"
- name: dcp-clips-by-unscaled-block-size
  fixed_in: '0.36'
  config: vllm-mooncake
  set:
  - model=tiny-mla
  - groups=null
  - vllm.mixed_precision=false
  - 'vllm.args={all: {tensor_parallel_size: 2, decode_context_parallel_size: 2, speculative_config: {method: mtp, num_speculative_tokens: 2}}}'
  bug: A finished request's blocks are clipped to its tokens by one rank's block size, so a block that only drafts reached is handed off too.
  edits:
  - file: v1/core/kv_cache_manager.py
    old: cdiv(num_computed_tokens, manager.block_size)
    new: cdiv(num_computed_tokens, group.block_size)
- name: drafter-writes-after-the-output
  fixed_in: '0.36'
  config: vllm-nixl
  bug: A step's output is ready before the drafter has written its KV, so a hand-off or a load can overtake that write.
  edits:
  - file: v1/worker/gpu/model_runner.py
    old: async_output.wait_for_stream(self.main_stream)
    new: pass
