"""`AsyncEngine`: `Engine`'s calls as coroutines. Calls that overlap in time share their steps."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from nanoserve.asynchronous.driver import Driver
from nanoserve.asynchronous.stream import Reader, TextStream
from nanoserve.config import engine_signature
from nanoserve.engine import Engine
from nanoserve.loading.updates import NamedTensors
from nanoserve.outputs import RequestOutput, Stats
from nanoserve.pooling_outputs import ChoiceOutput, EmbeddingOutput, ScoringOutput
from nanoserve.prompts import LoRARequest, Prompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.calls import Call, unless_all_failed
from nanoserve.session.chats import CHAT_OPTIONS
from nanoserve.session.inputs import OneOrEach
from nanoserve.session.jobs import Job, failure
from nanoserve.session.request_group import RequestGroup
from nanoserve.support import vllm_keywords
from nanoserve.text.chat_template import Message
from nanoserve.text.tokenizer import Tokenizer

# A cancelled task, or a dropped generator, ends a turn or two of the event loop later, and only
# then does whatever it was waiting for. This allows for sixteen such levels.
_TURNS_TO_SETTLE = 32


class AsyncEngine:
    """It takes `Engine`'s options, and returns when the model has loaded."""

    __signature__ = engine_signature()

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        started = Future[tuple[Engine, Driver]]()
        closing = threading.Event()
        work = partial(_build_and_drive, partial(Engine, model, **options), started, closing)
        (thread := threading.Thread(target=work, name="nanoserve", daemon=True)).start()
        try:
            self._engine, self._driver = started.result()
        except BaseException:  # after Ctrl-C, the thread must not go on to serve
            closing.set()
            raise
        self._streams: dict[Job, Reader] = {}
        self._shut_down = weakref.finalize(self, _shut_down, self._driver, closing, thread)

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = False,  # it has no effect: one bar could not show several calls
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        vllm_keywords.check_call(self.generate, vllm_options)
        inputs = self._engine.session.inputs
        read = partial(inputs.prompt_groups, prompts, sampling_params, lora_request, priority)
        return await self._complete(await asyncio.to_thread(read))

    async def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = False,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """The `options` are those of `Engine.chat`."""
        inputs = self._engine.session.inputs
        chat_options = {name: options.pop(name) for name in CHAT_OPTIONS if name in options}
        vllm_keywords.check_call(self._engine.chat, options)
        read = partial(
            inputs.chat_groups, messages, sampling_params, lora_request, priority, **chat_options
        )
        return await self._complete(await asyncio.to_thread(read))

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> AsyncGenerator[str, None]:
        """Yield one completion in pieces. Closing or dropping the stream cancels it."""
        read = partial(
            self._engine.session.inputs.stream_group, prompt, sampling_params, chat_options
        )
        reader = Reader()
        return TextStream(self._pieces(read, reader), reader)

    async def _pieces(
        self, read: Callable[[], RequestGroup], reader: Reader
    ) -> AsyncGenerator[str, None]:
        group = await asyncio.to_thread(read)
        job = Job([group], stream=True)
        updates = self._driver.submit(job)
        self._streams[job] = reader
        finished = False
        try:
            while not finished:
                progress = await updates.next()
                finished = bool(progress.outputs)
                for delta in filter(lambda delta: delta.text, progress.deltas):
                    yield delta.text
        finally:
            del self._streams[job]
            self._driver.release(job)
        group.end_stream()

    async def embed(self, texts: Any, **options: Any) -> list[EmbeddingOutput]:
        return await self._pool("embed", texts, **options)

    async def score(self, query: Any, documents: Any, **options: Any) -> list[ScoringOutput]:
        return await self._pool("score", query, documents, **options)

    async def choose(
        self, prompts: Any, options: Sequence[str], **keywords: Any
    ) -> list[ChoiceOutput]:
        return await self._pool("choose", prompts, options, **keywords)

    async def hidden_states(self, prompt: Prompt, **options: Any) -> torch.Tensor:
        (output,) = await self._pool("hidden_states", prompt, **options)
        return torch.from_numpy(output.embedding)

    async def _pool(
        self, name: str, *arguments: Any, use_tqdm: bool = False, **options: Any
    ) -> list[Any]:
        def check() -> Call[Any]:
            call: Call[Any] = self._engine.session.inputs.pooling().start(
                name, *arguments, **options
            )
            return call

        parts = (await asyncio.to_thread(check)).parts()
        outputs = []
        while part := await asyncio.to_thread(next, parts, None):
            await self._finish(part.groups)
            outputs += part.outputs()
        return unless_all_failed(outputs)

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread(self._engine.reset_prefix_cache)

    async def update_weights(self, named_tensors: NamedTensors) -> None:
        """Leave the tensors as they are until it returns. Calls made meanwhile wait for it."""
        await self._end_abandoned_calls("update_weights")
        await self._driver.change(partial(self._engine.update_weights, named_tensors))

    async def sleep(self, level: int = 1) -> None:
        await self._end_abandoned_calls("sleep")
        await self._driver.change(partial(self._engine.sleep, level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._driver.change(partial(self._engine.wake_up, tags))

    def is_sleeping(self) -> bool:
        self._driver.check_alive()
        return self._driver.asleep

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self._engine.get_default_sampling_params()

    @property
    def seed(self) -> int:
        return self._engine.seed

    @property
    def max_model_len(self) -> int:
        return self._engine.max_model_len

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    async def close(self) -> None:
        """Calls that are still open raise a `RuntimeError`."""
        await asyncio.to_thread(self._shut_down)

    async def __aenter__(self) -> "AsyncEngine":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _end_abandoned_calls(self, action: str) -> None:
        """Calls that nobody waits for any more must not make the engine seem busy."""
        for _ in range(_TURNS_TO_SETTLE):
            if not self._driver.open_choices:
                return
            await asyncio.sleep(0)
        for job, reader in list(self._streams.items()):
            if reader.has_left:
                self._driver.release(job, f"this stream's loop was left, and {action}() ended it")

    async def _complete(self, groups: list[RequestGroup]) -> list[RequestOutput]:
        if not groups:
            return []
        outputs = await self._finish(groups)
        if all(map(failure, outputs)):  # otherwise, the others' work is kept
            raise RuntimeError(failure(outputs[0]))
        return outputs

    async def _finish(self, groups: list[RequestGroup]) -> list[RequestOutput]:
        updates = self._driver.submit(job := Job(groups, fails_as_one=False))
        try:
            return (await updates.next()).outputs
        finally:
            self._driver.release(job)


def _build_and_drive(
    build: Callable[[], Engine], started: Future[tuple[Engine, Driver]], closing: threading.Event
) -> None:
    """One thread does both, since each thread that launches kernels gets its own OpenMP workers."""
    try:
        engine = build()
        driver = Driver(engine)
    except BaseException as error:
        return started.set_exception(error)
    with engine:
        started.set_result((engine, driver))
        driver.run(serving=lambda: not closing.is_set())


def _shut_down(driver: Driver, closing: threading.Event, thread: threading.Thread) -> None:
    closing.set()
    driver.stop("this engine is closed")
    if thread is not threading.current_thread():  # the garbage collector may run on any thread
        thread.join()
