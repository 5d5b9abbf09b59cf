"""The calls that users make. `session/session.py` carries them out, and `core.py` is one step."""

import os
import secrets
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from nanoserve.builder import build
from nanoserve.config import EngineConfig, engine_signature
from nanoserve.loading.updates import NamedTensors, host_copies
from nanoserve.outputs import RequestOutput, Stats
from nanoserve.prompts import LoRARequest, Prompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.inputs import OneOrEach
from nanoserve.session.snapshot import Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.support import checks, vllm_keywords
from nanoserve.support.guard import collector_paused
from nanoserve.text.chat_template import Message
from nanoserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nanoserve.pooling_outputs import ChoiceOutput, EmbeddingOutput, ScoringOutput


class Engine:
    """Generates text with `model`, a Hugging Face id or a folder. docs/api.md lists the options."""

    __signature__ = engine_signature()

    @collector_paused()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if options.get("seed") is None:  # or replicas and restarts would all draw the same samples
            options["seed"] = secrets.randbits(48)
        self.session = build(model, EngineConfig.from_keywords(options))  # front ends use it too

    def __repr__(self) -> str:
        scheduler = self.session.scheduler
        state = f"{scheduler}, {scheduler.blocks.pool}" if self.session.is_open else "closed"
        return f"Engine({self.session.inputs.model!r}, {state})"

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Complete one prompt or many. Outputs are in the order of the prompts."""
        if vllm_options:
            vllm_keywords.check_call(self.generate, vllm_options)
        groups = self.session.inputs.prompt_groups(prompts, sampling_params, lora_request, priority)
        return self.session.complete(groups, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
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
        if vllm_options:
            vllm_keywords.check_call(self.chat, vllm_options)
        groups = self.session.inputs.chat_groups(
            messages,
            sampling_params,
            lora_request,
            priority,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self.session.complete(groups, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> Generator[str, None, None]:
        """Yield one completion in pieces. Closing or dropping the stream cancels it."""
        group = self.session.inputs.stream_group(prompt, sampling_params, chat_options)
        return self.session.stream(group)

    def embed(
        self, texts: Any, *, use_tqdm: bool = True, **options: Any
    ) -> list["EmbeddingOutput"]:
        """A vector for each text. docs/retrieval.md has the options of this and the next three."""
        call = self.session.inputs.pooling().start("embed", texts, **options)
        return list(call.run(self.session, use_tqdm))

    def score(
        self, query: Any, documents: Any, *, use_tqdm: bool = True, **options: Any
    ) -> list["ScoringOutput"]:
        """How well each document answers the query."""
        call = self.session.inputs.pooling().start("score", query, documents, **options)
        return list(call.run(self.session, use_tqdm))

    def choose(
        self, prompts: Any, options: Sequence[str], *, use_tqdm: bool = True, **keywords: Any
    ) -> list["ChoiceOutput"]:
        """Each option's probability among them, after each prompt or conversation."""
        call = self.session.inputs.pooling().start("choose", prompts, options, **keywords)
        return list(call.run(self.session, use_tqdm))

    def hidden_states(self, prompt: Prompt, **options: Any) -> torch.Tensor:
        """The last layer's output after the final norm, [tokens, hidden] in float32 on the CPU."""
        call = self.session.inputs.pooling().start("hidden_states", prompt, **options)
        return torch.from_numpy(call.run(self.session, use_tqdm=False)[0].embedding)

    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> str:
        """Queue a prompt for `step` to work on, and return its id."""
        group = self.session.inputs.prompt_group(prompt, sampling_params, lora_request, priority)
        self.session.add_request(group)
        return group.id

    def step(self) -> StepReport:
        """Run one batch, and report what became of the requests from `add_request`."""
        return self.session.step()

    def snapshot(self) -> Snapshot:
        """The queues, the block tables and the pool, as they stand between two steps."""
        return self.session.snapshot()

    def abort_request(self, request_id: str) -> None:
        """Free a request now; the next step reports its output. A finished one is left alone."""
        self.session.abort_request(checks.text("request_id", request_id))

    def has_unfinished_requests(self) -> bool:
        """Whether any request is unfinished, or has output that `step` has yet to return."""
        return self.session.has_work()

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests keep their blocks."""
        self.session.between_steps(self.session.scheduler.forget_prefixes)

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Replace weights, by their names in transformers. It also empties the prefix cache."""
        tensors = host_copies(named_tensors)
        with self.session.idle("update_weights") as training:
            training.update(tensors)

    def sleep(self, level: int = 1) -> None:
        """Free the KV pool until `wake_up`. The weights stay, at either of vLLM's levels."""
        checks.integer("level", level, 1, 2)
        with self.session.idle("sleep") as training:
            training.sleep()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """End `sleep`, at once or in vLLM's two stages: ["weights"], and then ["kv_cache"]."""
        self.session.wake_up(tags)

    def is_sleeping(self) -> bool:
        return bool(self.session.training.sleeping_tags)

    def get_tokenizer(self) -> Tokenizer:
        return self.session.inputs.prompts.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends."""
        return replace(self.session.inputs.defaults)

    @property
    def seed(self) -> int:
        """Give it to another engine, to draw the same samples for requests that have no seed."""
        return self.session.inputs.seed

    @property
    def max_model_len(self) -> int:
        return self.session.limits.max_model_len

    @property
    def stats(self) -> Stats:
        return self.session.stats()

    def close(self) -> None:
        """Abort all requests, and free the weights and the cache."""
        self.session.between_steps(self.session.close)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
