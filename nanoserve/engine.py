"""The engine. Start reading at `_advance`: plan, run, commit. Everything else feeds or reads it."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nanoserve.builder import assemble
from nanoserve.config import EngineConfig, engine_signature
from nanoserve.outputs import RequestOutput, Stats
from nanoserve.processing.inputs import OneOrEach, Prompt
from nanoserve.processing.progress import progress
from nanoserve.processing.request_group import RequestGroup
from nanoserve.report.snapshot import Snapshot
from nanoserve.report.step_report import StepReport
from nanoserve.request import Request
from nanoserve.runner.memory import return_memory
from nanoserve.runner.runner import Launched, Runner
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import Event, StepPlan
from nanoserve.support import checks
from nanoserve.support.guard import Guard
from nanoserve.support.startup import collector_paused
from nanoserve.text.chat_template import Message
from nanoserve.text.tokenizer import Tokenizer


class Engine:
    """Generates text with `model`, a Hugging Face id or a folder. docs/api.md lists the options."""

    __signature__ = engine_signature()

    @collector_paused()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._guard = Guard()
        parts = assemble(model, EngineConfig.from_keywords(options), self._guard)
        self._inputs, self._scheduler, self._limits = parts.intake, parts.scheduler, parts.limits
        self._runner: Runner | None = parts.runner
        self._pool = parts.scheduler.blocks.pool
        self._in_flight: deque[tuple[Launched, list[Event]]] = deque()
        self._jobs: dict[str, RequestGroup] = {}  # the unfinished, by id
        self._stepped: set[RequestGroup] = (
            set()
        )  # those from `add_request` that are still to be reported
        self._changed: dict[str, RequestGroup] = {}  # those of them with news for the next report
        self._undelivered: deque[StepReport] = deque()  # a signal kept them from their caller
        self._watchers: list[Callable[[StepReport, Snapshot], None]] = []  # the seam of tracing

    def __repr__(self) -> str:
        state = f"{self._scheduler}, {self._pool}" if self._runner else "closed"
        return f"Engine({self._inputs.model!r}, {state})"

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete one prompt or many. Outputs are in the order of the prompts."""
        return self._complete(self._inputs.prompt_groups(prompts, sampling_params), use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the model's chat template."""
        jobs = self._inputs.chat_groups(
            messages,
            sampling_params,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self._complete(jobs, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> Generator[str, None, None]:
        """Yield one completion in pieces. Closing or dropping the stream cancels it."""
        return self._pieces(self._inputs.stream_group(prompt, sampling_params, chat_options))

    def add_request(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> str:
        """Queue a prompt for `step` to work on, and return its id."""
        job = self._inputs.prompt_group(prompt, sampling_params)
        with self._guard.held():
            self._queue([job])
            self._stepped.add(job)
        return job.id

    def step(self) -> StepReport:
        """Run one batch, and report what became of the requests from `add_request`."""
        report, kept = None, self._undelivered
        try:
            with self._guard.held():
                bare = kept.popleft() if kept else StepReport.of(self._scheduler, *self._advance())
                report = self._with_news(bare)
            return report
        except BaseException:  # a Ctrl-C that came during the bookkeeping takes effect after it
            if report:
                kept.appendleft(report)
            raise

    def snapshot(self) -> Snapshot:
        """The queues, the block tables and the pool, as they stand between two steps."""
        with self._guard.held():
            return Snapshot.of(self._scheduler, self._limits)

    def abort_request(self, request_id: str) -> None:
        """Free a request now; the next step reports its output. A finished one is left alone."""
        if job := self._jobs.get(checks.text("request_id", request_id)):
            self._guard.run(lambda: self._abort([job]))

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has work to do, or tokens to report that another call computed."""
        with self._guard.held():
            news = (not job.aborted for job in self._changed.values())
            return bool(self._jobs or self._undelivered) or any(news)

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests keep their blocks."""
        self._guard.run(self._scheduler.forget_prefixes)

    def get_tokenizer(self) -> Tokenizer:
        return self._inputs.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends."""
        return replace(self._inputs.defaults)

    @property
    def max_model_len(self) -> int:
        return self._limits.max_model_len

    @property
    def stats(self) -> Stats:
        held = self._pool.size - self._pool.num_free
        return replace(self._scheduler.stats, kv_bytes_used=held * self._limits.block_bytes)

    def close(self) -> None:
        """Abort all requests, and free the weights and the cache."""
        self._guard.run(self._shut_down)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _advance(self) -> tuple[StepPlan, list[Event], list[Request]]:
        """One step. Returns its plan, its events and the jobs that took part."""
        earlier = self._events_between_steps()
        try:
            self._plan_and_launch()
            plan, events = self._wait_and_commit()
            active = self._jobs_in(plan)
            self._note_changes(active)
        except BaseException:
            self._roll_back()
            raise
        events = earlier + events + self._scheduler.take_events()
        ran = [request for job in active for request in job.requests]
        self._tell_watchers(plan, events, ran)
        return plan, events, ran

    def _plan_and_launch(self) -> None:
        """One step, and with overlap a second, which is planned while the device runs the first."""
        runner, scheduler, queue = self._open_runner(), self._scheduler, self._in_flight
        while not queue or (
            len(queue) < self._limits.steps_in_flight and scheduler.can_plan_ahead()
        ):
            plan = scheduler.schedule()
            if not plan.chunks:
                return
            with self._guard.interruptible():
                launched = runner.launch(plan, queue[-1][0] if queue else None)
            queue.append((launched, scheduler.take_events()))

    def _wait_and_commit(self) -> tuple[StepPlan, list[Event]]:
        if not self._in_flight:
            return StepPlan(()), []
        launched, events = self._in_flight.popleft()
        with self._guard.interruptible():
            results = launched.wait()
        self._scheduler.commit(launched.plan, results)
        return launched.plan, events

    def _roll_back(self) -> None:
        self._in_flight.clear()
        self._scheduler.roll_back()
        self._note_changes([job for job in self._jobs.values() if job.finished])

    def _events_between_steps(self) -> list[Event]:
        """Such as aborts. If nobody is left for the step in flight, it is dropped."""
        events = self._scheduler.take_events()
        while self._in_flight and not self._scheduler.running:
            events += self._in_flight.pop()[1]
        return events

    def _jobs_in(self, plan: StepPlan) -> list[RequestGroup]:
        ids = dict.fromkeys(RequestGroup.id_of(chunk.request_id) for chunk in plan.chunks)
        return [self._jobs[job_id] for job_id in ids if job_id in self._jobs]

    def _tell_watchers(self, plan: StepPlan, events: list[Event], active: list[Request]) -> None:
        for watcher in self._watchers:
            report = StepReport.of(self._scheduler, plan, events, active)
            watcher(report, Snapshot.of(self._scheduler, self._limits, active))

    def _with_news(self, report: StepReport) -> StepReport:
        changed, self._changed = self._changed.values(), {}
        deltas = [delta for job in changed for delta in job.take_deltas()]
        finished = [job for job in changed if job.finished]
        self._stepped.difference_update(finished)
        outputs = [job.output() for job in finished]
        return replace(report, deltas=report.deltas + deltas, finished=report.finished + outputs)

    def _note_changes(self, jobs: Sequence[RequestGroup]) -> None:
        for job in jobs:
            if job in self._stepped:
                self._changed[job.id] = job
            if job.finished:
                self._jobs.pop(job.id, None)

    def _shut_down(self) -> None:
        self._abort(list(self._jobs.values()))
        self._changed.clear()
        self._undelivered.clear()
        self._in_flight.clear()
        self._scheduler.close()
        if self._runner:
            self._runner.close()
        self._runner = None
        return_memory()

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise RuntimeError("this engine is closed")
        return self._runner

    def _queue(self, jobs: Sequence[RequestGroup]) -> None:
        self._open_runner()
        for job in jobs:
            self._jobs[job.id] = job
            for request in job.requests:
                self._scheduler.add(request)

    def _abort(self, jobs: Sequence[RequestGroup]) -> None:
        live = [job for job in jobs if job.id in self._jobs]
        for job in live:
            for request in job.requests:
                if request.finish_reason is None:
                    self._scheduler.finish(request, "abort")
        self._note_changes(live)

    @contextmanager
    def _queued(self, jobs: Sequence[RequestGroup]) -> Iterator[None]:
        """However the caller leaves, its jobs do not stay behind."""
        try:
            with self._guard.held():
                self._queue(jobs)
            yield
        finally:
            self._guard.run(lambda: self._abort(jobs), wait=False)  # it may be in a finaliser

    def _complete(self, jobs: Sequence[RequestGroup], use_tqdm: bool) -> list[RequestOutput]:
        with self._queued(jobs), progress(jobs, self._scheduler.stats, shown=use_tqdm) as update:
            for job in jobs:
                while not job.finished:
                    with self._guard.held():
                        self._advance()
                    update(jobs)
        return [job.output() for job in jobs]

    def _pieces(self, job: RequestGroup) -> Generator[str, None, None]:
        with self._queued([job]):
            finished = False
            while not finished:
                with self._guard.held():
                    if not job.finished:
                        self._advance()
                    deltas, finished = job.take_deltas(), job.finished
                yield from (delta.text for delta in deltas if delta.text)
