"""Small workloads, each sized so that one thing happens where it is easy to see."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import nanoserve
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import EventKind
from nanoserve.support import checks
from nanoserve.support.log import logger
from nanoserve.support.terminal import flag
from nanoserve.trace import stand_in
from nanoserve.trace.recorder import Recorder

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, kw_only=True)
class Scenario:
    about: str
    event: EventKind | None = None  # the event that the scenario demonstrates
    prompts: tuple[str, ...] = ()
    max_tokens: int = 8
    options: dict[str, Any] = field(default_factory=dict)
    window: int | None = None  # the stand-in model's sliding window; a real model keeps its own


_RULES = "You are a kind tutor who gives short answers."
_STORY = (
    "Once upon a time a small robot lived by the sea, and every day it walked along the beach "
    "to count the boats that came home before dark."
)
_REPEATED = (
    f"{_RULES} What is rain?",
    "A small robot lived by the sea, and every day it walked along the beach.",
    f"{_RULES} What is rain?",
)
_SMALL = {"block_size": 4, "num_blocks": 16, "max_num_batched_tokens": 32}
# A lesson shows the same run every time, and the default drafts depend on timing.
_REPEATABLE = {"seed": 0, "speculative_model": "none"}

SCENARIOS = {
    "prefix-sharing": Scenario(
        about="Three prompts begin alike, so their first blocks are computed once and shared.",
        event="cache_hit",
        prompts=(f"{_RULES} Why is snow white?", f"{_RULES} What is rain?", f"{_RULES} Say hello."),
        max_tokens=6,
        options=_SMALL,
    ),
    "chunked-prefill": Scenario(
        about="A long prompt is read in chunks, while another request goes on decoding.",
        event="chunked",
        prompts=("Tell me a story.", _STORY),
        options=_SMALL | {"max_num_batched_tokens": 8},
    ),
    "preemption": Scenario(
        about="Three requests outgrow the pool. The newest gives up its blocks, and recomputes.",
        event="preempted",
        prompts=(
            "The red fox ran over the hill",
            "A small boat came home before dark",
            "My old cat sleeps in the sun",
        ),
        max_tokens=10,
        options=_SMALL | {"num_blocks": 9},
    ),
    "eviction": Scenario(
        about="Requests run one by one. Their blocks stay cached until the room is needed.",
        event="evicted",
        prompts=_REPEATED,
        max_tokens=3,
        options=_SMALL | {"num_blocks": 7, "max_num_seqs": 1},
    ),
    "offloading": Scenario(
        about="Requests run one by one in a small pool. Evicted blocks move to host memory, and "
        "come back when the first prompt is repeated.",
        event="host_hit",
        prompts=_REPEATED,
        max_tokens=3,
        options=_SMALL | {"num_blocks": 7, "max_num_seqs": 1, "kv_offloading_size": 0.1},
    ),
    "speculation": Scenario(
        about="The engine guesses the next tokens by copying earlier text, and the model checks "
        "these drafts in one step. Each right guess saves a step, and the output is the same.",
        event="drafted",
        prompts=("one two three four one two three four one two",),
        max_tokens=20,
        options=_SMALL | {"speculative_model": "ngram", "num_speculative_tokens": 3},
    ),
    "sliding-window": Scenario(
        about="This model looks only at a window of the latest tokens. Blocks that fall behind it "
        "are released, so the request stops needing more memory as it grows.",
        event="released",
        prompts=("The red fox ran over the hill and far away",),
        max_tokens=18,
        options=_SMALL,
        window=8,
    ),
    "kv-compression": Scenario(
        about="Once the prompt is read, compression keeps only its most useful tokens, in fewer "
        "blocks. That saves memory, and may change the output.",
        event="compressed",
        prompts=(_STORY,),
        options=_SMALL | {"kv_policy": "snapkv:budget=12,window=4,pool=3"},
    ),
}
DEFAULT_SCENARIO = "prefix-sharing"


class Experiment:
    """An engine with a scenario's prompts queued. The caller's arguments override the scenario."""

    def __init__(
        self,
        name: str | None,
        model: str | os.PathLike[str] | None,
        prompts: Sequence[str] | None,
        max_tokens: int | None,
        options: dict[str, Any],
    ) -> None:
        if name is None and prompts is not None:
            self.title = "Your prompts"
            scenario = Scenario(about="", max_tokens=32)
        else:
            self.title = checks.one_of("the scenario", name or DEFAULT_SCENARIO, SCENARIOS)
            scenario = SCENARIOS[self.title]
        self.event = scenario.event
        self._real = model is not None
        self._params = SamplingParams(
            temperature=0,
            max_tokens=scenario.max_tokens if max_tokens is None else max_tokens,
            ignore_eos=prompts is None,  # a scenario needs outputs of a known length
        )
        texts = scenario.prompts if prompts is None else checks.listed("prompts", prompts)
        texts = [checks.text("a prompt", text) for text in texts]

        defaults = scenario.options if self._real else stand_in.OPTIONS | scenario.options
        if options.get("kv_cache_memory_bytes"):  # the other way to size the pool
            defaults = defaults | {"num_blocks": None}
        settings = {name: (defaults | options)[name] for name in scenario.options | options}
        about = (
            scenario.about if prompts is None else "",  # it describes the scenario's own prompts
            f"Model: {model}" if self._real else stand_in.LABEL,
            " ".join(_as_flag(*setting) for setting in settings.items() if setting[1] is not None),
        )
        self.about = "\n".join(filter(None, about))
        self.engine: Engine
        defaults = _REPEATABLE | defaults
        if model is None:
            known = (text for each in SCENARIOS.values() for text in each.prompts)
            self.engine = stand_in.stand_in([*known, *texts], scenario.window, defaults | options)
        else:
            self.engine = nanoserve.Engine(model, **(defaults | options))
        for text in texts:
            self.add(text)

    def add(self, prompt: str) -> str:
        params = self._params
        # Sample only the prompt's own words, and no part of a character, so that the random
        # output is readable.
        if not self._real:
            tokenizer = self.engine.get_tokenizer()
            words = [t for t in tokenizer.encode(prompt) if "\ufffd" not in tokenizer.decode(t)]
            params = replace(params, allowed_token_ids=words or None)
        try:
            return self.engine.add_request(prompt, params)
        # Prompts are added one by one, so the error would always say "prompt 0".
        except ValueError as error:
            name = f"prompt {checks.brief(prompt)}"
            raise ValueError(str(error).replace("prompt 0", name, 1)) from None

    def record(self) -> Recorder:
        """Run to the end, and close the engine."""
        kinds = set()
        with self.engine, Recorder(self.engine, title=self.title, about=self.about) as trace:
            while self.engine.has_unfinished_requests():
                kinds |= {event.kind for event in self.engine.step().events}
        if self.event and self.event not in kinds:
            logger.warning(f"With this model and these settings, no {self.event!r} event happens.")
        return trace


def _as_flag(name: str, value: object) -> str:
    """A setting written as a command-line flag, so that a reader sees how to change it."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={value}"


def stand_in_engine(texts: Sequence[str] = (), **options: Any) -> "Engine":
    """An engine on the stand-in, with a token for each word of `texts`. It has no requests."""
    texts = [checks.text("a text", text) for text in checks.listed("texts", texts)]
    return stand_in.stand_in(texts, None, _REPEATABLE | stand_in.OPTIONS | options)


def run_scenario(
    name: str,
    model: str | os.PathLike[str] | None = None,
    *,
    prompts: Sequence[str] | None = None,
    max_tokens: int | None = None,
    **options: Any,
) -> Recorder:
    """Trace a scenario, on the stand-in unless `model` is given. `options` are `Engine`'s."""
    return Experiment(name, model, prompts, max_tokens, options).record()
