version: 2
runtime: sim
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, max_batched_tokens: 6, max_seqs: 1, prefix_cache: false}
parts: ["my_parts:FirstPromptCache", "my_parts:ShortestFirst"]
workload:
  requests:
    - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11], max_tokens: 4}
    - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 8, 9], max_tokens: 4}
