"""The HTTP server: its routes, its key and its errors.

Uvicorn has a thread of its own, and the engine keeps the thread that built it. If a second
thread launched kernels, OpenMP would start a second set of workers, which would slow both sets.
"""

import asyncio
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from nanoserve.asynchronous.driver import Driver, JobEndedError, Updates
from nanoserve.asynchronous.tracker import Job, Progress
from nanoserve.server import messages, responses
from nanoserve.server.connections import HttpServer
from nanoserve.server.dialect import BlockReply
from nanoserve.server.errors import ApiError, refusing
from nanoserve.server.intake import Intake
from nanoserve.server.json_text import Json, read_object, to_json
from nanoserve.server.limits import MAX_BACKLOG, Timeouts
from nanoserve.server.metrics import Metrics
from nanoserve.server.protocol import count_tokens, parse_request, prepare
from nanoserve.server.replies import Reply
from nanoserve.server.workers import BLOCK, Workers
from nanoserve.support.checks import brief

if TYPE_CHECKING:
    from nanoserve.engine import Engine

_TRANSLATIONS: dict[str, Callable[[Json], Json]] = {
    "/responses": responses.to_chat,
    "/messages": messages.to_chat,
}
_STOPPED = "the server is shutting down, and the request did not finish in time"


class Server:
    def __init__(
        self,
        engine: "Engine",
        *,
        model: str,
        api_key: str | None,
        max_queue: int,
        timeouts: Timeouts | None = None,
        allowed_origins: Sequence[str] = (),  # of web pages that may call it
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
        self._driver, self._max_queue = Driver(engine, MAX_BACKLOG), max_queue
        self._watchers: dict[Job, asyncio.Task[None]] = {}
        self._metrics = Metrics(engine, self._driver)
        self._intake, self._writers = Intake(self._check_room), Workers(2)
        self._workers = *self._intake.workers, self._writers

        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        for route in ("/completions", "/chat/completions", *_TRANSLATIONS):
            v1.post(route)(self._complete)
        v1.post("/messages/count_tokens")(self._count_tokens)
        v1.get("/models")(self._list_models)
        v1.get("/models/{name:path}")(self._show_model)
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.include_router(v1)
        app.get("/health")(self._health)
        app.get("/metrics")(self._show_metrics)
        for kind in (ApiError, JobEndedError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _refuse)
        if allowed_origins:
            allowed: Any = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
            app.add_middleware(CORSMiddleware, allow_origins=allowed_origins, **allowed)
        self.http = HttpServer(app, self._timeouts, partial(self._driver.stop, _STOPPED))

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
        sent = (
            key.strip() if scheme.lower() == "bearer" else "",
            request.headers.get("x-api-key", ""),
        )
        right = (self._api_key or "").encode()
        if right and not any(secrets.compare_digest(key.encode("latin-1"), right) for key in sent):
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
        # All checks come first, since a stream cannot change its HTTP status later.
        route = request.scope["route"].path.removeprefix("/v1")
        parse = partial(self._parse, route)
        job, reply = await self._intake.take(request, parse, chat=route != "/completions")
        self._check_room()
        updates = self._driver.submit(job)
        self._watchers[job] = asyncio.create_task(self._release_when_gone(request, job))
        if job.stream:
            events, headers = self._events(reply, updates), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        blocks = self._writers.blocks(reply.pieces((await self._next(updates)).outputs))
        if len(first := await anext(blocks)) < BLOCK:
            return Response(first, media_type="application/json")
        return StreamingResponse(_chain(first, blocks), media_type="application/json")

    async def _release_when_gone(self, request: Request, job: Job) -> None:
        """ASGI also reports a disconnect once the whole response has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._driver.release(job)
        del self._watchers[job]

    def _check_room(self) -> None:
        self._driver.check_alive()
        if (choices := self._driver.open_choices) >= self._max_queue:
            message = f"the queue is full, with {choices} choices open; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def _read(self, data: bytes) -> Json:
        body = read_object(data, "the body")
        self._check_model(body.get("model", self._model))
        return body

    def _parse(self, route: str, data: bytes) -> tuple[Job, Reply | BlockReply]:
        body = self._read(data)
        with refusing():
            translated = _TRANSLATIONS.get(route, dict)(body)
        request = parse_request(self._engine, translated, chat=route != "/completions")
        job = prepare(self._engine, request)
        if route == "/responses":
            return job, responses.ResponsesReply(self._model, request, body)
        if route == "/messages":
            return job, messages.MessagesReply(self._model, request)
        return job, Reply(self._engine, self._model, request)

    async def _count_tokens(self, request: Request) -> Response:
        def count(data: bytes) -> int:
            with refusing():
                return count_tokens(self._engine, messages.to_chat(self._read(data), counting=True))

        return _json({"input_tokens": await self._intake.take(request, count, chat=True)})

    async def _next(self, updates: Updates) -> Progress:
        progress = await updates.next()
        self._metrics.observe(progress.outputs)
        return progress

    async def _events(self, reply: Reply | BlockReply, updates: Updates) -> AsyncIterator[str]:
        try:
            while not (progress := await self._next(updates)).outputs:
                yield "".join(reply.events(progress))
            if progress.outputs[0].prompt_logprobs is None:
                yield "".join(reply.events(progress))
            else:  # these events hold the whole reply
                async for block in self._writers.blocks(reply.events(progress)):
                    yield block
        except (ApiError, JobEndedError) as error:
            yield reply.error_events(ApiError.of(error))


async def _chain(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for block in rest:
        yield block


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    path, headers = request.scope["path"], getattr(error, "headers", None)
    if isinstance(error, ClientDisconnect):  # while it was sending its body
        return Response(status_code=499)
    if isinstance(error, HTTPException):  # from the router
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {brief(path)}")
    elif isinstance(error, ApiError | JobEndedError):
        refusal = ApiError.of(error)
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(
            refusal.status
        )
    else:
        refusal = ApiError(500, "the server has a fault; see its log")
    body = messages.error_body(refusal) if path.startswith("/v1/messages") else refusal.body
    return _json(body, refusal.status, headers)
