# A completion that comes late or twice changes nothing, and an abort in mid-load waits for the load.
# To break it: --set 'bugs=[assert-on-stray-completion]'
version: 2
runtime: sim
workload:
  synthetic: {requests: 4, prompt_tokens: 100, output_tokens: 8}
faults:
  - {kind: duplicate, when: decode, request: 0}
  - {kind: duplicate, when: loading, target: release, request: 1}
  - {kind: abort, when: loading, request: 2}
