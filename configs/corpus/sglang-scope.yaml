# The files that the corpus is measured on, by part, and what in them cannot run without hardware.
# The tokenizer, the detokenizer and the encoder servers are in no part, since they handle no KV.
# See docs/gate.md.
parts:
  Scheduler: [managers/schedule*, managers/req.py, managers/overlap_utils.py, managers/*_delayer.py, managers/decode_rows.py]
  Mooncake: [disaggregation/mooncake/*]
  NIXL: [disaggregation/nixl/*]
  Other transfer backends: [disaggregation/mori/*, disaggregation/ascend/*, disaggregation/fake/*]
  Prefill, decode and shared code:
    - disaggregation/[!e]*
  Storage backends: [mem_cache/storage/*]
  Host tier:
    - managers/cache_controller.py
    - managers/hisparse_coordinator.py
    - mem_cache/pool_host/*
    - mem_cache/hybrid_cache/*
    - mem_cache/buffer_mode/*
    - mem_cache/memory_pool_host.py
    - mem_cache/hicache*
  KV managers: [mem_cache/*]
other_hardware: _?is_(npu|hip|xpu|mlu|mps)(\(\))?
needs_hardware:
  disaggregation/ascend/*: it is for Ascend's NPUs
  mem_cache/storage/npu_memcache/*: it is for Ascend's NPUs
