# Llama-3.1-8B on one RTX 4090. Fitted to the kernel times in github.com/casys-kaist/LLMServingSim at 5daddb2
# (MIT): over 310 steps the median error is 1.8%, and the p90 5.6%. Steps that mix a prompt with decoding were
# held out: over 5,670 steps the median error is 7.7%, and the p90 25.2%.
version: 1
cost:
  prefill_ms: [0.3064, 0, 1.85e-06]
  decode_ms: [0, 0.0001449, 0.007014]
  curve:
  - {tokens: 1, ms: 16.56}
  - {tokens: 2, ms: 17.11}
  - {tokens: 4, ms: 17.11}
  - {tokens: 8, ms: 17.21}
  - {tokens: 16, ms: 17.5}
  - {tokens: 32, ms: 18.56}
  - {tokens: 64, ms: 18.99}
  - {tokens: 128, ms: 21.13}
  - {tokens: 256, ms: 25.89}
  - {tokens: 512, ms: 50.31}
  - {tokens: 1024, ms: 97.21}
  - {tokens: 2048, ms: 188.8}
  kv_bytes_per_token: 131072
