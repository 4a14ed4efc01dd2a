# Exactly the blocks that an asynchronous load writes are exempt from zeroing, group by group.
# The second pass hits on the decode side, so its private window and ring lie below the loaded token range.
# To break it: --set 'bugs=[zero-by-token-range]'
version: 2
runtime: sim
model: tiny-hybrid
workload:
  synthetic: {requests: 4, prompt_tokens: 100, output_tokens: 4}
  passes: 2
