# The arguments of llm-d's guide to wide expert parallelism, with its variables filled in.
# Each role is one server of 16 data-parallel ranks, and each rank is an engine.
runtime: sim
subject: vllm
engine: {block_size: 64, blocks: 64}
vllm:
  args:
    all: >
      vllm serve deepseek-ai/DeepSeek-R1-0528
      --disable-access-log-for-endpoints=/health,/metrics
      --enable-expert-parallel --tensor-parallel-size 1
      --data-parallel-size 16 --data-parallel-size-local 8 --data-parallel-start-rank 0
      --data-parallel-address 10.0.0.1 --data-parallel-rpc-port 5555
      --data-parallel-multi-port-external-lb
      --moe-backend deep_gemm
      --kv_transfer_config '{"kv_connector":"NixlConnector","kv_role":"kv_both","kv_load_failure_policy":"fail"}'
    prefill: >
      --port 8000 --data-parallel-supervisor-port 8008 --gpu-memory-utilization 0.80
      --all2all-backend deepep_high_throughput
    decode: >
      --port 8200 --data-parallel-supervisor-port=8208 --max-num-batched-tokens 256 --max-num-seqs 256
      --all2all-backend deepep_low_latency --enable-dbo --dbo-decode-token-threshold 32
workload:
  synthetic: {requests: 32, prompt_tokens: [100, 400], output_tokens: [2, 6]}
faults:
  - {kind: abort, when: loading, rate: 0.1}
