"""The HTTP server: its routes, its key and its errors.

Uvicorn has a thread of its own, and the engine keeps the thread that built it. If a second
thread launched kernels, OpenMP would start a second set of workers, which would slow both sets.
"""

import asyncio
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from nanoserve.asynchronous.driver import Driver, JobEndedError, Updates
from nanoserve.prompts import LoRARequest
from nanoserve.server import messages, responses, tokens
from nanoserve.server.access import AccessCheck
from nanoserve.server.adapters import ServedModels
from nanoserve.server.blocks import BlockReply
from nanoserve.server.connections import HttpServer
from nanoserve.server.errors import ApiError, failed_completion, refusing
from nanoserve.server.intake import Intake, until_gone
from nanoserve.server.json_text import Json, json_pieces, read_object, to_json
from nanoserve.server.limits import MAX_BACKLOG, Timeouts
from nanoserve.server.messages_reply import MessagesReply
from nanoserve.server.metrics import Metrics
from nanoserve.server.pooling import EMBEDDINGS, RERANK, PoolingRequest, paired_bytes, parse_pooling
from nanoserve.server.protocol import parse_request, prepare
from nanoserve.server.refusals import refuse
from nanoserve.server.replies import Reply
from nanoserve.server.request_log import Outcome, RequestLog
from nanoserve.server.responses_reply import ResponsesReply
from nanoserve.server.template_defaults import MODELS_OWN, TemplateDefaults
from nanoserve.server.workers import BLOCK, Workers, in_blocks
from nanoserve.session.jobs import Job, Progress

if TYPE_CHECKING:
    from nanoserve.engine import Engine

_TRANSLATIONS: dict[str, Callable[[Json], Json]] = {
    "/responses": responses.to_chat,
    "/messages": messages.to_chat,
}
MAX_SILENCE = 10.0  # seconds in a stream, since clients and proxies give up on a silent one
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
        allowed_hosts: Sequence[str] = (),  # its names, beside those of loopback
        lora_modules: Sequence[LoRARequest] = (),
        template: TemplateDefaults = MODELS_OWN,
    ) -> None:
        template.check(engine)
        self._template = template
        self._timeouts = timeouts or Timeouts()
        self._engine = engine
        self._api_key = api_key
        self._models = ServedModels(engine, model, lora_modules)
        self._started = int(time.time())
        self._driver = Driver(engine, MAX_BACKLOG)
        self._max_queue = max_queue
        self._watchers: dict[Job, asyncio.Task[None]] = {}
        self._metrics = Metrics(engine, self._driver)
        self._intake = Intake(self._check_room)
        self._writers = Workers(2)
        self._workers = *self._intake.workers, self._writers

        keyed = [Depends(self._check_key)]
        v1 = APIRouter(prefix="/v1", dependencies=keyed)
        for route in ("/completions", "/chat/completions", *_TRANSLATIONS):
            v1.post(route)(self._complete)
        v1.post("/messages/count_tokens")(self._count_tokens)
        v1.get("/models")(self._list_models)
        v1.get("/models/{name:path}")(self._show_model)
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.include_router(v1)
        for route in (EMBEDDINGS, *RERANK):
            app.post(route, dependencies=keyed)(self._pool)
        app.post("/tokenize", dependencies=keyed)(self._tokenize)
        app.post("/detokenize", dependencies=keyed)(self._detokenize)
        app.get("/health")(self._health)
        app.get("/metrics")(self._show_metrics)
        for kind in (ApiError, JobEndedError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, refuse)
        if allowed_origins:
            allowed: Any = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
            app.add_middleware(CORSMiddleware, allow_origins=allowed_origins, **allowed)
        guarded = RequestLog(AccessCheck(app, allowed_origins, allowed_hosts))
        self.http = HttpServer(guarded, self._timeouts, partial(self._driver.stop, _STOPPED))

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
        names = self._models.model, *self._models.adapters
        return _json({"object": "list", "data": list(map(self._model_card, names))})

    async def _show_model(self, name: str) -> Response:
        return _json(self._model_card(self._models.choose(name)))

    def _model_card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "nanoserve",
            "max_model_len": self._engine.max_model_len,
            "parent": self._models.model if name in self._models.adapters else None,
        }

    async def _complete(self, request: Request) -> Response:
        # All checks come first, since a stream cannot change its HTTP status later.
        route = request.scope["route"].path.removeprefix("/v1")
        parse = partial(self._parse, route)
        job, reply = await self._intake.take(request, parse, chat=route != "/completions")
        self._check_room()
        updates = self._submit(request, job)
        outcome = Outcome.of(request.scope)
        if job.stream:
            events = self._events(reply, updates, outcome)
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        return await self._send(reply.pieces((await self._next(updates, outcome)).outputs))

    async def _pool(self, request: Request) -> Response:
        """The parts run one after another, so that one long list cannot fill the queue."""
        path = request.scope["route"].path
        reranks = path in RERANK  # which may run a chat template
        parse = partial(self._parse_pooling, path)
        weigh = self._weigh_pairs if reranks else None
        pooling = await self._intake.take(request, parse, chat=reranks, weigh=weigh)
        self._check_room()
        reply = pooling.reply
        job = None
        for part in pooling.parts:
            if job:  # the last one keeps its places until the reply has been sent
                self._release(job)
            job = Job(part.groups, fails_as_one=False)
            progress = await self._submit(request, job).next()
            self._metrics.observe(progress.outputs)
            await self._writers.run(partial(reply.add, part))
        Outcome.of(request.scope).note_tokens(reply.prompt_tokens, reply.cached_tokens, 0)
        return await self._send(json_pieces(reply.whole()))

    async def _send(self, pieces: Iterable[str]) -> Response:
        blocks = self._writers.blocks(pieces)
        if len(first := await anext(blocks)) < BLOCK:
            return Response(first, media_type="application/json")
        return StreamingResponse(_chain(first, blocks), media_type="application/json")

    def _submit(self, request: Request, job: Job) -> Updates:
        updates = self._driver.submit(job)
        self._watchers[job] = asyncio.create_task(self._release_when_gone(request, job))
        return updates

    async def _release_when_gone(self, request: Request, job: Job) -> None:
        await until_gone(request)
        self._driver.release(job)
        del self._watchers[job]

    def _release(self, job: Job) -> None:
        """For a job that has ended, while its client may still be waiting for others."""
        self._driver.release(job)
        if watcher := self._watchers.pop(job, None):
            watcher.cancel()

    def _check_room(self) -> None:
        self._driver.check_alive()
        if (choices := self._driver.open_choices) >= self._max_queue:
            message = f"the queue is full, with {choices} choices open; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def _read(self, data: bytes) -> tuple[Json, str]:
        """The body, and the name of the model or adapter that it asks for."""
        body = read_object(data, "the body")
        return body, self._models.choose(body.get("model"))

    def _parse(self, route: str, data: bytes) -> tuple[Job, Reply | BlockReply]:
        body, model = self._read(data)
        with refusing():
            translated = _TRANSLATIONS.get(route, dict)(body)
        chat = route != "/completions"
        adapter = self._models.adapters.get(model)
        request = parse_request(
            self._engine,
            translated,
            chat=chat,
            adapter=adapter,
            template=self._template.for_body(len(data)),
            may_drop_messages=route == "/responses" and body.get("truncation") == "auto",
        )
        job = prepare(self._engine, request)
        if job.stream:
            _check_first_token(job)
        if route == "/responses":
            return job, ResponsesReply(model, request, body)
        if route == "/messages":
            return job, MessagesReply(model, request)
        return job, Reply(self._engine, model, request)

    def _parse_pooling(self, path: str, data: bytes) -> PoolingRequest:
        body, model = self._read(data)
        adapter = self._models.adapters.get(model)
        return parse_pooling(
            self._engine, path, body, model=model, adapter=adapter, template=self._template
        )

    def _weigh_pairs(self, data: bytes) -> int:
        body, _ = self._read(data)
        return paired_bytes(body)

    async def _count_tokens(self, request: Request) -> Response:
        def count(body: Json, template: TemplateDefaults) -> Json:
            self._engine.session.inputs.prompts.require_generation()
            ids = tokens.prompt_ids(self._engine, messages.to_chat(body, counting=True), template)
            return {"input_tokens": len(ids)}

        return await self._without_generating(request, count, chat=True)

    async def _tokenize(self, request: Request) -> Response:
        tokenize = partial(tokens.tokenize, self._engine)
        return await self._without_generating(request, tokenize, chat=True)

    async def _detokenize(self, request: Request) -> Response:
        def detokenize(body: Json, _: TemplateDefaults) -> Json:
            return tokens.detokenize(self._engine, body)

        return await self._without_generating(request, detokenize, chat=False)

    async def _without_generating(
        self, request: Request, answer: Callable[[Json, TemplateDefaults], Json], *, chat: bool
    ) -> Response:
        def work(data: bytes) -> Json:
            with refusing():
                return answer(self._read(data)[0], self._template.for_body(len(data)))

        return await self._send(json_pieces(await self._intake.take(request, work, chat=chat)))

    async def _next(self, updates: Updates, outcome: Outcome) -> Progress:
        progress = await updates.next()
        if progress.outputs:
            self._metrics.observe(progress.outputs)
            outcome.note_outputs(progress.outputs)
        return progress

    async def _next_by(self, deadline: float, updates: Updates, outcome: Outcome) -> Progress:
        """The next progress, or an empty one at the deadline."""
        alarm = updates.loop.call_at(deadline, updates.queue.put_nowait, Progress([], []))
        try:
            return await self._next(updates, outcome)
        finally:
            alarm.cancel()

    async def _events(
        self, reply: Reply | BlockReply, updates: Updates, outcome: Outcome
    ) -> AsyncIterator[str]:
        clock = updates.loop.time
        try:
            yield reply.opening_events()
            due = clock() + MAX_SILENCE
            while not (progress := await self._next_by(due, updates, outcome)).outputs:
                # Each choice may echo a prompt. The tokens of a call that is held give no block.
                for block in filter(None, in_blocks(reply.events(progress))):
                    yield block
                    due = clock() + MAX_SILENCE
                if clock() >= due:
                    yield reply.keep_alive()
                    due = clock() + MAX_SILENCE
            if progress.outputs[0].prompt_logprobs is None:
                for block in in_blocks(reply.events(progress)):
                    yield block
            else:  # these events hold the whole reply
                async for block in self._writers.blocks(reply.events(progress)):
                    yield block
        except (ApiError, JobEndedError) as error:
            outcome.note_error(ApiError.of(error))
            yield reply.error_events(ApiError.of(error))


def _check_first_token(job: Job) -> None:
    """A form that can have no first token gets its 400 here, while a stream can still say so."""
    request = job.groups[0].requests[0]
    if request.grammar and request.max_length > request.prompt_length:
        request.sample_spec_at(request.prompt_length)
        if request.grammar.error:
            raise failed_completion(request.grammar.error)


async def _chain(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for block in rest:
        yield block


def _json(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")
