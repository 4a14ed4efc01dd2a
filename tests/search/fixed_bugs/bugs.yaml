# The search was written with these in view.
- name: mooncake-send-raises-never-expires
  fixed_in: '0.36'
  config: vllm-mooncake
  bug: When the prefill worker's send raises, the transfer stays marked as sending, so its blocks never expire and leak.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py
    old: "finally:\n                for _, send_meta"
    new: "else:\n                for _, send_meta"
- name: mooncake-dead-prefill-wait
  fixed_in: '0.35'
  config: vllm-mooncake
  bug: When the prefill worker dies or its connection is lost during a pull, decode holds the request and its blocks for nine minutes before it fails it.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py
    old: await _recv_unless_lost(sock, monitor)
    new: await sock.recv()
- name: store-late-reply-raises-again
  fixed_in: '0.36'
  config: vllm-mooncake-store
  bug: When the reply to a timed-out look-up arrives during the next call, that call raises zmq.Again, so a look-up loses its hit, or a reset says that it failed.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake_store/worker.py
    old: 'except zmq.Again:'
    new: 'except ():'
- name: store-hung-lookup-blocks-scheduler
  fixed_in: '0.34'
  config: vllm-mooncake-store
  bug: When the store hangs in a look-up, the scheduler waits for the reply with no time limit, so requests stall instead of computing locally.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake_store/worker.py
    old: extra_config.get("lookup_timeout_s", 1.0)
    new: 1e6
- name: offload-failed-copy-asserts
  fixed_in: '0.34'
  config: vllm-offloading
  bug: When a copy to or from the offload tier fails, the worker asserts and the engine dies.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/offloading/worker.py
    old: is_load = job_id in
    new: assert transfer_result.success; is_load = job_id in
- name: offload-second-reset-asserts
  fixed_in: '0.34'
  config: vllm-offloading
  bug: When a reset finds jobs in flight and a second reset follows before any step, the second one dies on an assertion.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/offloading/scheduler.py
    old: assert not self._current_batch_write_candidate_block_ids
    new: assert not self._current_batch_jobs_to_flush; assert not self._current_batch_write_candidate_block_ids
- name: offload-reset-stores-stale-window-blocks
  fixed_in: '0.36'
  config: vllm-offloading
  bug: After a connector reset that preempts nobody, a running request stores again from sliding-window blocks that it has freed and others have reused, so later hits load wrong KV.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/offloading/scheduler.py
    old: block_ids[:] = [
    new: _ = [
- name: nixl-lost-connection-keeps-peer
  fixed_in: '0.35'
  config: vllm-nixl
  bug: When a read fails with a lost connection while the peer's metadata is still loaded, decode never handshakes again, so later reads from that peer keep failing.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/base_worker.py
    old: self._disconnected_remote_engines.add(meta.remote.engine_id)
    new: pass
- name: nixl-late-first-heartbeat
  fixed_in: '0.35'
  config: vllm-nixl
  bug: When a request reaches decode late in its lease and must queue, its first heartbeat waits for the next round, so the lease expires and the hand-off is lost.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/base_scheduler.py
    old: 'elif self._new_heartbeat_reqs:'
    new: 'elif False:'
- name: nixl-second-turn-read-under-running-step
  fixed_in: '0.36'
  config: vllm-nixl
  bug: With bidirectional_kv_xfer and async scheduling, a kv_producer frees blocks that a step in flight still writes, so a second turn's read from decode into them is overwritten with wrong KV.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/connector.py
    old: has_unordered_loads or bool(
    new: has_unordered_loads or False and bool(
- name: push-pairs-by-repeatable-request-id
  fixed_in: '0.36'
  config: vllm-nixl-push
  bug: When two requests in flight share an external request id, prefill pairs pushes by that id and not by transfer_id, so one request gets the other's KV or never gets any.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/push_scheduler.py
    old: params["transfer_id"],
    new: __import__("re").sub(r"-[0-9a-fA-F]{8}$", "", request.request_id),
  - file: distributed/kv_transfer/kv_connector/v1/nixl/push_scheduler.py
    old: transfer_id = get_transfer_id(params)
    new: transfer_id = __import__("re").sub(r"-[0-9a-fA-F]{8}$", "", request.request_id)
  - file: distributed/kv_transfer/kv_connector/v1/nixl/push_worker.py
    old: '[transfer_id] = reg_data'
    new: '[rid] = reg_data'
  - file: distributed/kv_transfer/kv_connector/v1/nixl/push_worker.py
    old: .pop(transfer_id, None)
    new: .pop(next((k for k, r in self._pending_d_registrations.items() if r["transfer_id"] == transfer_id), None), None)
- name: moriio-unmatched-releases-grow
  fixed_in: '0.36'
  config: vllm-moriio-read
  bug: A release that matches no request, such as a duplicate or late one, stays in the prefill worker's list for ever, which grows and is scanned at every step.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: now - first_seen > self.moriio_config.defer_timeout
    new: 'False'
- name: moriio-early-ack-expires
  fixed_in: '0.35'
  config: vllm-moriio-write
  bug: When both legs are sent at once and decode releases the transfer during a prefill that outlasts defer_timeout, the parked ack is dropped and prefill's blocks leak.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: ' and req_id not in self._unfinished_write_sends'
    new: ''
- name: multi-keeps-first-handshake-only
  fixed_in: '0.35'
  config: vllm-multi
  bug: When two children both report handshake metadata (NIXL and UMBP), only the first one's is kept and given to both, so the engine dies at start-up.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/multi_connector.py
    old: MultiKVConnectorHandshakeMetadata(metadata=metadata)
    new: next(m for m in metadata if m is not None)
- name: priority-preemption-keeps-unencoded-image
  fixed_in: '0.35'
  config: vllm-offloading
  bug: With priority scheduling, a request preempted in the step that scheduled its image leaves the image marked as cached though never encoded, so its next use kills the engine with an encoder cache miss.
  edits:
  - file: v1/core/sched/scheduler.py
    old: not self.encoder_cache_manager.try_rollback_allocations(
    new: False and not self.encoder_cache_manager.try_rollback_allocations(

# These were held out at first, and their misses then informed the search.
- name: push-lease-expires-under-write
  fixed_in: '0.35'
  config: vllm-nixl-push
  bug: When a slow push is still in flight as its lease ends, prefill frees and reuses the source blocks, so decode gets another request's KV.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/push_worker.py
    old: return req_id in self._inflight_pushes
    new: return False
- name: push-starts-after-release
  fixed_in: '0.35'
  config: vllm-nixl-push
  bug: When prefill's handshake with decode outlasts the lease, the deferred push still starts, from blocks that were freed and reused, so decode gets another request's KV.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/push_worker.py
    old: request_id not in self._reqs_to_send
    new: 'False'
- name: nixl-read-outlasts-lease
  uncovers: content/block-missing-after-load  # the window hole, in a load that is no longer refused
  fixed_in: '0.35'
  config: vllm-nixl
  bug: When a read starts within its lease but is so slow that it ends after prefill has freed and reused the blocks, decode accepts it and answers from wrong KV.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/pull_worker.py
    old: lapsed.add(req_id)
    new: pass
- name: mooncake-pull-after-abort-waits
  fixed_in: '0.36'
  config: vllm-mooncake
  bug: When the prefill leg is aborted and the proxy does not cancel the decode leg, a pull that comes after the abort waits eight minutes, holding decode's blocks and a sender task, instead of failing at once.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py
    old: 'if expired is not None:'
    new: 'if False:'
- name: mooncake-restarted-prefill-keeps-address
  fixed_in: '0.35'
  config: vllm-mooncake
  bug: When a prefill worker restarts under the same engine id on a new port, decode keeps the old address and never asks the bootstrap server again, so every later hand-off from it fails.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py
    old: "elsewhere.\n                            self._forget_peer_agents(worker_addr)"
    new: elsewhere.
- name: moriio-write-abort-loses-completion
  fixed_in: '0.35'
  config: vllm-moriio-write
  bug: When a request is aborted on decode while it waits for prefill's write, its transfer id is unmapped at once, so the write's completion matches nothing and decode's blocks leak.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: self._write_recvs_in_flight.setdefault(request_id, False)
    new: pass
- name: moriio-read-failed-handshake-kills-decode
  fixed_in: '0.36'
  config: vllm-moriio-read
  bug: When decode's handshake with one prefill worker fails or times out, the step raises and the decode engine dies, instead of failing only that worker's requests.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: "< 2:\n                if not"
    new: "< 2:\n                if int(vote.item()) == 0 or not"
- name: store-failed-load-retried-for-ever
  fixed_in: '0.35'
  config: vllm-mooncake-store
  bug: With the recompute policy, when the store lists a key but keeps failing to read it, the request looks it up and loads it again and again and never computes it, so it hangs.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake_store/scheduler.py
    old: or request.request_id in self._load_failed_req_ids
    new: ''
  - file: v1/request.py
    old: ' or self.has_failed_kv_load'
    new: ''
- name: offload-null-page-shifts-chunk
  fixed_in: '0.34'
  config: vllm-offloading
  bug: With several blocks to an offload chunk and a sliding window, a store skips a null page that follows a live one, so later blocks land at the wrong offsets and a later hit loads wrong KV.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/offloading/store_triggers/candidates.py
    old: start_gpu_block_idx = gpu_block_idx
    new: pass
  - file: distributed/kv_transfer/kv_connector/v1/offloading/store_triggers/candidates.py
    old: src_block_ids.append(block_id)
    new: "if block_id == 0: continue\n                if start_gpu_block_idx is None: start_gpu_block_idx = gpu_block_idx + i\n                src_block_ids.append(block_id)"
- name: streaming-piece-overruns-max-len
  fixed_in: '0.35'
  config: vllm-offloading
  bug: When a piece of streaming input takes its session past max_model_len, it is scheduled anyway and overruns the request's blocks and the runner's token table, which corrupts state or kills the engine.
  edits:
  - file: v1/core/sched/scheduler.py
    old: if new_num_tokens + self.num_sampled
    new: if False and new_num_tokens + self.num_sampled

# These were chosen after the search was finished, by reading alone.
- name: failed-sync-load-stays-cached
  fixed_in: '0.36'
  config: vllm-moriio-read
  bug: With the recompute policy, the blocks of a synchronous load that failed stay in the prefix cache, so a hit reads KV that never arrived.
  edits:
  - file: v1/core/sched/scheduler.py
    old: 'if sync_blocks_to_evict:'
    new: 'if sync_blocks_to_evict and not self.recompute_kv_load_failures:'
- name: waiting-request-pins-encoder-cache
  fixed_in: '0.36'
  config: vllm-offloading
  bug: A waiting request that hits one image in the encoder cache and has no room for the next keeps that hit pinned, so the room may never come.
  edits:
  - file: v1/core/sched/scheduler.py
    old: and request_id not in self.encoder_cache_mismatch_reqs
    new: and False
- name: mooncake-abort-of-queued-prefill-raises
  fixed_in: '0.35'
  config: vllm-mooncake
  bug: When a prefill request is aborted before it has blocks, the sender's task dies of a KeyError, and the other aborts of that step are never applied.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py
    old: "reqs_not_processed:\n            existing = self.reqs_need_send.get(transfer_id)"
    new: "reqs_not_processed:\n            existing = self.reqs_need_send[transfer_id]"
- name: mooncake-pull-after-expiry-waits
  fixed_in: '0.34'
  config: vllm-mooncake
  bug: A pull that comes after prefill has timed its blocks out waits eight minutes for a prefill that has already happened, instead of failing at once.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py
    old: self._expired_transfer_ids[transfer_id] = now
    new: pass
- name: moriio-reused-id-loses-release
  fixed_in: '0.35'
  config: vllm-moriio-read
  bug: When a request reuses the transfer id of one that has just been released, its own release is dropped as a duplicate, so prefill keeps its blocks.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: "intersection_update(\n                self._completed_notification_owners"
    new: "intersection_update(\n                live_transfer_ids"
- name: moriio-release-waits-for-handshake
  fixed_in: '0.36'
  config: vllm-moriio-read
  bug: Decode makes a handshake even to release a hand-off that it will not read, so a prefill worker that cannot answer stops the decode engine.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: "if not any(meta.local_block_ids):\n                continue"
    new: "if False:\n                continue"
- name: moriio-refused-write-never-ends
  fixed_in: '0.35'
  config: vllm-moriio-write
  bug: When a transfer has ended before prefill schedules its request, every write is refused and nothing reports the request as sent, so its blocks leak.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_engine.py
    old: 'for transfer_id in set(transfer_ids):'
    new: 'for transfer_id in ():'
- name: moriio-aborted-prefill-tells-nobody
  fixed_in: '0.35'
  config: vllm-moriio-write
  bug: When the prefill leg is aborted before any write, decode is not told, and keeps its blocks for good.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/moriio/moriio_connector.py
    old: self._writer.abort_before_write(request_id, meta)
    new: pass
- name: push-evicts-peer-under-write
  fixed_in: '0.35'
  config: vllm-nixl-push
  bug: When a write outlasts engine_ttl and another decode worker appears, prefill removes the first one's agent and descriptors while NIXL still uses them.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/nixl/push_worker.py
    old: return busy | set(self._inflight_pushes.values())
    new: return busy
- name: store-readmitted-request-loses-save
  fixed_in: '0.35'
  config: vllm-mooncake-store
  bug: When a request runs again in the step that reports its preemption, its new save is dropped with the old ones, so that KV never reaches the store.
  edits:
  - file: distributed/kv_transfer/kv_connector/v1/mooncake_store/worker.py
    old: 'for req_id in metadata.preempted_req_ids:'
    new: 'for req_id in ():'
  - file: distributed/kv_transfer/kv_connector/v1/mooncake_store/worker.py
    old: pending_save_req_ids = {
    new: "for req_id in meta.preempted_req_ids: self.kv_send_thread.delete_finished_stored_request(req_id)\n        pending_save_req_ids = {"
