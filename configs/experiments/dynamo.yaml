# Dynamo's frontend before its own vLLM workers, with no etcd or NATS. docs/routers.md says what to install.
version: 2
runtime: ray
subject: vllm
model: tiny-dense
engine: {blocks: 256, max_batched_tokens: 256}
transfer: {lease_s: 10}
router:
  command: [python, -m, dynamo.frontend, --http-host, "{host}", --http-port, "{port}"]
  ready: /health
  worker: [dynamo.vllm, --disaggregation-mode, "{role}"]
  env:
    DYN_DISCOVERY_BACKEND: file
    DYN_FILE_KV: "{scratch}"
    DYN_REQUEST_PLANE: tcp
    DYN_EVENT_PLANE: zmq
    DYN_TCP_RPC_HOST: "{host}"
    DYN_TCP_RESPONSE_STREAM_HOST: "{host}"
    DYN_EVENT_PLANE_HOST: "{host}"
    DYN_SYSTEM_HOST: "{host}"
    DYN_SYSTEM_PORT: "{health_port}"
  # The others need a tap on a leg, and Dynamo's legs are not HTTP.
  cases: [
    plain, stream, plain-chat, stream-with-usage, token-ids, prompt-lengths, same-prompt-again, one-token,
    no-max-tokens, max-completion-tokens, min-tokens, stop-at-first-token, prompt-too-long, output-too-long,
    two-prompts, two-choices, hang-up-in-prefill, hang-up-in-decode-queue,
  ]
