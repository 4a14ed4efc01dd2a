version: 1
cost:
  decode_ms: [0, 0.0002, 0.01]
  curve: [{tokens: 1, ms: 15}, {tokens: 256, ms: 25}]
  kv_bytes_per_token: 131072
