"""A small, correct proxy for vLLM's NixlConnector. `kvrig run docs/examples/my_proxy.yaml` tests it."""

import argparse
import itertools
import json

import aiohttp
from aiohttp import web


class Proxy:
    """aiohttp does not cancel a handler whose client has left. So a hand-off always gets to a decode worker,
    which alone can release it, and a stream ends at its next write."""

    def __init__(self, prefill_urls, decode_urls):
        self.prefill_urls, self.decode_urls = itertools.cycle(prefill_urls), itertools.cycle(decode_urls)

    async def handle(self, request):
        body = await request.json()
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            for _ in range(2):
                try:
                    return await self.both_legs(session, request, body)
                except aiohttp.ClientError:
                    continue  # with a new prefill, since decode may have released the old one's blocks
        return web.json_response({"error": {"message": "no worker answered"}}, status=502)

    async def both_legs(self, session, request, body):
        prefill = await self.prefill(session, request, body)
        if prefill.status != 200:
            return await self.prefill_failed(prefill)
        url = next(self.decode_urls) + request.path
        async with session.post(
            url, json=self.decode_body(request, body, json.loads(prefill.body))
        ) as decode:
            first_piece = await decode.content.readany()
            return await self.relay(request, decode, first_piece)

    async def prefill(self, session, request, body):
        url = next(self.prefill_urls) + request.path
        async with session.post(url, json=self.prefill_body(body)) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    async def prefill_failed(self, prefill):
        return prefill

    def prefill_body(self, body):
        lengths = ("min_tokens", "max_completion_tokens", "stream_options")
        kept = {key: value for key, value in body.items() if key not in lengths}
        return kept | {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}

    def decode_body(self, request, body, prefill_reply):
        return body | {"kv_transfer_params": prefill_reply["kv_transfer_params"]}

    async def relay(self, request, decode, first_piece):
        response = web.StreamResponse(status=decode.status, headers={"Content-Type": decode.content_type})
        try:
            await response.prepare(request)
            await response.write(first_piece)
            async for piece in decode.content.iter_any():
                await response.write(piece)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.abort()  # a stream that ended in good order would look complete
        return response


def main(proxy_class=Proxy, **server_options):
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--prefill", nargs="+", required=True)
    parser.add_argument("--decode", nargs="+", required=True)
    options = parser.parse_args()
    proxy, app = proxy_class(options.prefill, options.decode), web.Application()
    app.add_routes(
        [web.post("/v1/completions", proxy.handle), web.post("/v1/chat/completions", proxy.handle)]
    )
    web.run_app(app, host="127.0.0.1", port=options.port, **server_options)


if __name__ == "__main__":
    main()
