"""The example proxy, with one bug in it. Usage: buggy_proxy.py CLASS OPTION..."""

import asyncio
import os
import runpy
import sys
from pathlib import Path

from aiohttp import web

example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/my_proxy.py"))
Proxy = example["Proxy"]

# Bugs that real routers have had


class KeepsMinTokens(Proxy):
    """vllm-project/router#71"""

    def prefill_body(self, body):
        return super().prefill_body(body) | {"min_tokens": body.get("min_tokens", 0)}


class RestoresMaxTokensAsZero(Proxy):
    """production-stack#797"""

    def decode_body(self, request, body, prefill_reply):
        return {"max_tokens": 0} | super().decode_body(request, body, prefill_reply)


class RelaysNoHandOff(Proxy):
    """smg#1622"""

    def decode_body(self, request, body, prefill_reply):
        return body


class PairsLegsByClientsId(Proxy):
    """vllm#27987"""

    def __init__(self, *urls):
        super().__init__(*urls)
        self.hand_offs = {}

    def decode_body(self, request, body, prefill_reply):
        name = request.headers.get("X-Request-Id", object())
        return super().decode_body(request, body, self.hand_offs.setdefault(name, prefill_reply))


class DropsDecodeLeg(Proxy):
    """dynamo#13855"""

    cancels = True


class HangUpsOpenBreaker(Proxy):
    """sglang#31206"""

    cancels, failures = True, 0

    async def handle(self, request):
        if self.failures >= 10:
            return web.json_response({"error": {"message": "the circuit is open"}}, status=503)
        try:
            return await super().handle(request)
        finally:
            self.failures += not request.transport or request.transport.is_closing()


class RetriesWithOldHandOff(Proxy):
    """kthena#1423"""

    async def prefill(self, session, request, body):
        if "prefill" not in request:
            request["prefill"] = await super().prefill(session, request, body)
        return request["prefill"]


class WaitsAfterPrefillFails(Proxy):
    """sglang#29017"""

    async def prefill_failed(self, prefill):
        await asyncio.Event().wait()


# One for each check that those leave out


class PrefillMakesAllTokens(Proxy):
    def prefill_body(self, body):
        return super().prefill_body(body) | {"max_tokens": body["max_tokens"]}


class ReversesBlocks(Proxy):
    def decode_body(self, request, body, prefill_reply):
        prefill_reply["kv_transfer_params"]["remote_block_ids"][0].reverse()
        return super().decode_body(request, body, prefill_reply)


class AsksForOneTokenLess(Proxy):
    def decode_body(self, request, body, prefill_reply):
        return super().decode_body(request, body, prefill_reply) | {"max_tokens": body["max_tokens"] - 1}


class EndsBrokenStreamQuietly(Proxy):
    async def relay(self, request, decode, first_piece):
        type(request).transport = None
        return await super().relay(request, decode, first_piece)


class DiesOnStreams(Proxy):
    async def relay(self, request, decode, first_piece):
        if decode.content_type == "text/event-stream":
            print("cannot relay a stream", flush=True)
            os._exit(7)
        return await super().relay(request, decode, first_piece)


if __name__ == "__main__":
    proxy = globals()[sys.argv.pop(1)]
    example["main"](proxy, handler_cancellation=getattr(proxy, "cancels", False))
