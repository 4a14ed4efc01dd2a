"""The routes."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from cluster.driver.experiment import Experiment
from cluster.serve.errors import ApiError, json_response
from cluster.serve.formatter import Formatter
from cluster.serve.gateway import Gateway
from cluster.serve.intake import check_model, work_item
from cluster.serve.params import ChatParams, CompletionParams, parse
from cluster.serve.reply import Reply

_SMALLEST_BODY_LIMIT = 1 << 20
_BODY_BYTES_PER_TOKEN = 32  # ample for a whole context, even in JSON's escapes
_WARM_UPS: tuple[tuple[bytes, type[CompletionParams | ChatParams]], ...] = (
    (b'{"prompt": "Hi"}', CompletionParams),
    (b'{"messages": [{"role": "user", "content": "Hi"}]}', ChatParams),
)


class Routes:
    def __init__(
        self, experiment: Experiment, gateway: Gateway, registry: CollectorRegistry, api_key: str | None
    ) -> None:
        self._experiment = experiment
        self._gateway = gateway
        self._registry = registry
        self._api_key = api_key
        self._body_limit = max(_SMALLEST_BODY_LIMIT, _BODY_BYTES_PER_TOKEN * experiment.layout.max_context)
        self._model = {
            "id": experiment.config.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvrig",
            "max_model_len": experiment.layout.max_context,
        }

    def app(self) -> Starlette:
        routes = [
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/chat/completions", self._chat_completions, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        errors = (ApiError, HTTPException, ClientDisconnect, Exception)
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys(errors, _error_response), lifespan=self._warmed_up
        )

    @asynccontextmanager
    async def _warmed_up(self, app: Starlette) -> AsyncIterator[None]:
        """The first request must not wait for imports, or for the chat template to compile."""
        for body, kind in _WARM_UPS:
            with suppress(ApiError):  # a model may have no tokenizer or template
                await run_in_threadpool(work_item, self._experiment, parse(body, kind))
        yield

    async def _completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionParams)

    async def _chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatParams)

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        self._gateway.check_health()  # readiness probes poll this route
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, request: Request) -> Response:
        self._check_key(request)
        self._gateway.check_health()
        check_model(self._experiment, request.path_params["name"])
        return json_response(self._model)

    async def _health(self, request: Request) -> Response:
        self._gateway.check_health()
        return Response()

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(self, request: Request, kind: type[CompletionParams | ChatParams]) -> Response:
        arrival_ns = self._gateway.now_ns()  # as in vLLM, reading and tokenizing count towards its TTFT
        self._check_key(request)
        self._gateway.check_room()  # before the work of reading a request that it cannot take
        params = parse(await self._body(request), kind)
        item = await run_in_threadpool(work_item, self._experiment, params)  # a long prompt takes a while
        answer = self._gateway.submit(item, params.stop, arrival_ns)
        return Reply(answer, Formatter(self._experiment, params, answer), self._gateway.leave)

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self._body_limit:
                raise ApiError(
                    413, "body_too_large", f"the body is over the limit of {self._body_limit} bytes"
                )
        return bytes(body)

    def _check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._api_key.encode()):
            raise ApiError(401, "invalid_api_key", "send the server's API key as `Authorization: Bearer KEY`")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        return ApiError(error.status_code, "unknown_route", message).response()
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "invalid_json", "the body was cut short").response()
    return ApiError(500, "internal_error", repr(error)).response()  # uvicorn goes on to print its stack
