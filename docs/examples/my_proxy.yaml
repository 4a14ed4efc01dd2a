# Puts my_proxy.py through the router suite. It passes, since all that it shows is vLLM's own.
version: 2
subject: vllm
model: tiny-dense
engine: {blocks: 256}
transfer: {lease_s: 10}
router:
  command: [python, my_proxy.py, --port, "{port}", --prefill, "{prefill_urls}", --decode, "{decode_urls}"]
  known:
    - content/handoff-of-another-prompt
    - content/handoff-of-another-choice
    - content/handoff-of-a-repeated-leg
    - completion/lease-of-another-choice
    - completion/lease-of-a-repeated-leg
    - leak/unexplained-expiry-of-a-choice
