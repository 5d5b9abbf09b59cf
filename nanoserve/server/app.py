"""The HTTP server: its routes, its key and its errors.

Uvicorn has a thread of its own, and the engine keeps the thread that built it. If a second
thread launched kernels, OpenMP would start a second set of workers, which would slow both sets.
"""

import asyncio
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nanoserve.processing.request_group import RequestGroup
from nanoserve.server.connections import HttpServer
from nanoserve.server.driver import Driver, Update
from nanoserve.server.errors import ApiError
from nanoserve.server.intake import Intake
from nanoserve.server.json_text import Json, json_pieces, read_object, to_json
from nanoserve.server.limits import Timeouts
from nanoserve.server.metrics import Metrics
from nanoserve.server.protocol import ApiRequest, parse_request
from nanoserve.server.replies import Reply
from nanoserve.server.tracker import Progress, prepare
from nanoserve.server.workers import BLOCK, Workers
from nanoserve.support.checks import brief

if TYPE_CHECKING:
    from nanoserve.engine import Engine


class Server:
    def __init__(
        self,
        engine: "Engine",
        *,
        model: str,
        api_key: str | None,
        max_queue: int,
        timeouts: Timeouts | None = None,
    ) -> None:
        self._timeouts = timeouts or Timeouts()
        self._engine, self._model, self._api_key = engine, model, api_key
        self._model_info = {
            "id": model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "nanoserve",
            "max_model_len": engine.max_model_len,
        }
        self._driver = Driver(engine, max_queue)
        self._metrics = Metrics(engine, self._driver)
        self._intake, self._writers = Intake(self._driver.check_room), Workers(2)
        self._workers = *self._intake.workers, self._writers

        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        v1.post("/completions")(self._complete)
        v1.post("/chat/completions")(self._complete)
        v1.get("/models")(self._list_models)
        v1.get("/models/{name:path}")(self._show_model)
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.include_router(v1)
        app.get("/health")(self._health)
        app.get("/metrics")(self._show_metrics)
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _refuse)
        self.http = HttpServer(app, self._timeouts, self._driver.stop)

    def run(self, listener: socket.socket) -> bool:
        """Serve until `http` is told to exit and has answered its requests. False if it failed."""
        thread = threading.Thread(target=self.http.run, args=([listener],), daemon=True)
        thread.start()
        self._driver.run(serving=thread.is_alive)
        thread.join()
        for workers in self._workers:
            workers.close()
        return self.http.should_exit and not self._driver.failed

    async def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        sent = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._api_key and not secrets.compare_digest(sent, self._api_key.encode()):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    def _check_model(self, name: Any) -> None:
        if name != self._model:
            message = f"the model {brief(name)} is not served here; {self._model!r} is"
            raise ApiError(404, message, code="model_not_found", param="model")

    async def _health(self) -> Response:
        self._driver.check_alive()
        for what, seconds in [
            ("the engine has", self._driver.stalled_for),
            (
                "the threads for requests and replies have",
                max(w.stalled_for for w in self._workers),
            ),
        ]:
            if seconds > self._timeouts.stall:
                raise ApiError(503, f"{what} made no progress for {seconds:.0f} seconds")
        return _json({"status": "ok"})

    async def _show_metrics(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _list_models(self) -> Response:
        return _json({"object": "list", "data": [self._model_info]})

    async def _show_model(self, name: str) -> Response:
        self._check_model(name)
        return _json(self._model_info)

    async def _complete(self, request: Request) -> Response:
        # ASGI also reports a disconnect once the whole response has been sent.
        async def client_gone() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        chat = request.url.path.endswith("/chat/completions")
        # All checks come first, since a stream cannot change its HTTP status later.
        api_request, groups = await self._intake.take(request, self._parse, chat=chat)
        updates = self._driver.submit(api_request, groups, client_gone)
        reply = Reply(self._engine, self._model, api_request)
        if api_request.stream:
            events, headers = self._events(reply, updates), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        blocks = self._writers.blocks(reply.pieces((await self._next(updates)).outputs))
        if len(first := await anext(blocks)) < BLOCK:
            return Response(first, media_type="application/json")
        return StreamingResponse(_chain(first, blocks), media_type="application/json")

    def _parse(self, data: bytes, chat: bool) -> tuple[ApiRequest, list[RequestGroup]]:
        body = read_object(data, "the body")
        self._check_model(body.get("model", self._model))
        request = parse_request(self._engine, body, chat=chat)
        return request, prepare(self._engine, request)

    async def _next(self, updates: asyncio.Queue[Update]) -> Progress:
        update = await updates.get()
        if isinstance(update, ApiError):
            raise update
        self._metrics.observe(update.outputs)
        return update

    async def _events(self, reply: Reply, updates: asyncio.Queue[Update]) -> AsyncIterator[str]:
        try:
            while not (progress := await self._next(updates)).outputs:
                yield "".join(map(_event, reply.chunks(progress)))
                if not updates.empty():  # `get` would not wait, so other clients would get no turn
                    await asyncio.sleep(0)
            if progress.outputs[0].prompt_logprobs is None:
                yield "".join(map(_event, reply.chunks(progress)))
            else:  # these chunks hold the whole reply
                async for block in self._writers.blocks(_large_events(reply.chunks(progress))):
                    yield block
        except ApiError as error:
            yield _event(error.body)
        yield "data: [DONE]\n\n"


async def _chain(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for block in rest:
        yield block


def _event(content: Json) -> str:
    return f"data: {to_json(content)}\n\n"  # all ASCII, so that no text can end the line


def _large_events(contents: Iterable[Json]) -> Iterator[str]:
    for content in contents:
        yield "data: "
        yield from json_pieces(content)
        yield "\n\n"


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return _json(error.body, error.status, headers.get(error.status))
    if isinstance(error, HTTPException):  # from the router
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
        return _json(ApiError(error.status_code, message).body, error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):  # while it was sending its body
        return Response(status_code=499)
    return _json(ApiError(500, "the server has a fault; see its log").body, 500)
