"""The engine. Start at `EngineCore.step`. `Engine` wraps it with the calls that users make."""

import os
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nanoserve.builder import build
from nanoserve.config import EngineConfig, engine_signature
from nanoserve.loading.updates import NamedTensors, host_copies
from nanoserve.outputs import RequestOutput, Stats
from nanoserve.prompts import LoRARequest
from nanoserve.runner.executor import Executor, Interruptible
from nanoserve.runner.memory import return_memory
from nanoserve.runner.runner import Launched
from nanoserve.sampling_params import SamplingParams
from nanoserve.scheduler import Scheduler
from nanoserve.session.inputs import OneOrEach, Prompt
from nanoserve.session.loop import StepLoop
from nanoserve.session.snapshot import Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.step import Event, StepPlan
from nanoserve.support import checks, vllm_keywords
from nanoserve.support.guard import Guard
from nanoserve.support.startup import collector_paused
from nanoserve.text.chat_template import Message
from nanoserve.text.tokenizer import Tokenizer


class EngineCore:
    def __init__(self, scheduler: Scheduler, runner: Executor, overlap: bool) -> None:
        """With `overlap`, the host plans and launches the next step while a GPU runs this one."""
        self.scheduler = scheduler
        self.runner = runner
        self.overlap = overlap
        self.in_flight: deque[tuple[Launched, list[Event]]] = deque()  # oldest first

    def step(self) -> tuple[StepPlan, list[Event]]:
        """Schedule, run, commit. Returns the plan that was committed, and what happened in it."""
        scheduler = self.scheduler
        queue = self.in_flight
        while not queue or (self.overlap and len(queue) == 1 and scheduler.can_plan_ahead()):
            plan = scheduler.schedule()
            if not plan.chunks:
                break
            launched = self.runner.launch(plan, previous=queue[-1][0] if queue else None)
            queue.append((launched, scheduler.take_events()))
        if not queue:
            return StepPlan(()), scheduler.take_events()
        launched, events = queue.popleft()
        scheduler.commit(launched.plan, launched.wait())
        return launched.plan, events + scheduler.take_events()


class Engine:
    """Generates text with `model`, a Hugging Face id or a folder. docs/api.md lists the options."""

    __signature__ = engine_signature()

    @collector_paused()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._guard = Guard()
        parts = build(model, EngineConfig.from_keywords(options), self._guard)
        self._inputs = parts.inputs
        self._host = parts.host
        self._on_close = parts.close
        self._scheduler = parts.scheduler
        self._limits = parts.limits
        self._check_ranks = parts.check_ranks
        runner = Interruptible(parts.runner, self._guard)
        core = EngineCore(parts.scheduler, runner, parts.limits.overlap)
        self._loop = StepLoop(core, parts.models, parts.limits, self._guard)

    def __repr__(self) -> str:
        state = f"{self._scheduler}, {self._scheduler.blocks.pool}" if self._loop.core else "closed"
        return f"Engine({self._inputs.model!r}, {state})"

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Complete one prompt or many. Outputs are in the order of the prompts."""
        vllm_keywords.check_call(self.generate, vllm_options)
        groups = self._inputs.prompt_groups(prompts, sampling_params, lora_request)
        return self._loop.complete(groups, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the model's chat template."""
        vllm_keywords.check_call(self.chat, vllm_options)
        groups = self._inputs.chat_groups(
            messages,
            sampling_params,
            lora_request,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self._loop.complete(groups, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> Generator[str, None, None]:
        """Yield one completion in pieces. Closing or dropping the stream cancels it."""
        return self._loop.stream(self._inputs.stream_group(prompt, sampling_params, chat_options))

    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> str:
        """Queue a prompt for `step` to work on, and return its id."""
        group = self._inputs.prompt_group(prompt, sampling_params, lora_request)
        self._loop.add([group], via_step=True)
        return group.id

    def step(self) -> StepReport:
        """Run one batch, and report what became of the requests from `add_request`."""
        return self._loop.step()

    def snapshot(self) -> Snapshot:
        """The queues, the block tables and the pool, as they stand between two steps."""
        with self._guard.held():
            return Snapshot.of(self._scheduler, self._limits)

    def abort_request(self, request_id: str) -> None:
        """Free a request now; the next step reports its output. A finished one is left alone."""
        self._loop.abort(checks.text("request_id", request_id))

    def has_unfinished_requests(self) -> bool:
        """Whether any request is unfinished, or has output that `step` has yet to return."""
        return self._loop.has_work()

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests keep their blocks."""
        self._guard.run(self._scheduler.forget_prefixes)

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Replace weights, by their names in transformers. It also empties the prefix cache."""
        tensors = host_copies(named_tensors)
        with self._loop.idle("update_weights") as models:
            models.update(tensors, self._scheduler.forget_prefixes)

    def sleep(self, level: int = 1) -> None:
        """Free the KV pool until `wake_up`. The weights stay, at either of vLLM's levels."""
        checks.integer("level", level, 1, 2)
        with self._loop.idle("sleep") as models:
            self._scheduler.forget_prefixes()
            models.sleep()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """End `sleep`, at once or in vLLM's two stages: ["weights"], and then ["kv_cache"]."""
        with self._guard.held():
            self._loop.open_models().wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._loop.open_models().asleep

    def get_tokenizer(self) -> Tokenizer:
        return self._inputs.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends."""
        return replace(self._inputs.defaults)

    @property
    def seed(self) -> int:
        """Give it to another engine, to draw the same samples for requests that have no seed."""
        return self._inputs.seed

    @property
    def max_model_len(self) -> int:
        return self._limits.max_model_len

    @property
    def stats(self) -> Stats:
        held = self._limits.num_blocks - self._scheduler.blocks.pool.num_free
        pool = held * self._limits.block_bytes
        host = self._host.used
        return replace(self._scheduler.stats, kv_bytes_used=pool, host_bytes_used=host)

    def close(self) -> None:
        """Abort all requests, and free the weights and the cache."""
        self._guard.run(self._shut_down)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _shut_down(self) -> None:
        self._loop.close()
        self._on_close()
        self._check_ranks = lambda: None  # it holds this rank's weights
        return_memory()
