# The files that the corpus is measured on, by part, and what in them cannot run without hardware.
# See docs/gate.md.
parts:
  Scheduler: [v1/core/sched/*]
  KV managers: [v1/core/*]
  NIXL: [v1/nixl/*]
  Mooncake: [v1/mooncake/*]
  Mooncake's store: [v1/mooncake_store/*]
  MoRIIO: [v1/moriio/*]
  Offloading's further tiers: [kv_offload/tiering/*, kv_offload/fs/*, kv_offload/async_lookup.py, kv_offload/file_mapper.py]
  Offloading: [kv_offload/*, v1/offloading/*, v1/offloading_connector.py]
  SimpleCPUOffload: [simple_kv_offload/*, v1/simple_cpu_offload_connector.py]
  LMCache: [v1/lmcache*]
  Other connectors: [v1/umbp/*, v1/hf3fs/*, v1/hisparse/*, v1/flexkv*, v1/example_*, v1/*_bench_connector.py]
  MultiConnector and shared code: [distributed/kv_transfer/*]
other_hardware: current_platform\.is_(rocm|xpu|tpu)\(\)
needs_hardware:
  kv_offload/cpu/platforms/cuda.py: it calls the CUDA runtime
  kv_offload/cpu/platforms/rocm.py: it is for AMD's GPUs
  kv_offload/cpu/platforms/xpu.py: it is for Intel's GPUs
