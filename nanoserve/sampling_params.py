"""How one request samples, and when it stops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any

from nanoserve.structured_params import StructuredOutputsParams
from nanoserve.support import checks
from nanoserve.support.vllm_keywords import FIXED_IN_SAMPLING, without_fixed

MAX_COMPLETIONS = 16384
_FLAGS = ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output", "detokenize")


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """The defaults are neutral: they sample from the model as it is. See docs/api.md.

    Fields may be changed. A request checks them again, and keeps a copy, when it is added.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    logits_processors: Sequence[Callable[[list[int], Any], Any]] | None = None
    seed: int | None = None
    n: int = 1
    max_tokens: int | None = 256
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    bad_words: Sequence[str] | None = None
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # in a chat, the most tokens that reasoning may have

    def __post_init__(self) -> None:
        for name, low, high in (
            ("temperature", 0, 1e6),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("repetition_penalty", 1e-6, 1e6),
            ("presence_penalty", -2, 2),
            ("frequency_penalty", -2, 2),
        ):
            setattr(self, name, checks.number(name, getattr(self, name), low, high))
        if self.top_p == 0:
            raise ValueError("top_p must be above 0; for greedy decoding use temperature=0")
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.n = checks.integer("n", self.n, 1, MAX_COMPLETIONS)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        for name in ("max_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), 0))
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is over max_tokens={self.max_tokens}")
        keep = self.truncate_prompt_tokens
        if keep not in (None, -1):
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", keep, 1)
        for name in _FLAGS:
            checks.flag(name, getattr(self, name))
        self._copy_collections()
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.of(self.structured_outputs)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings are found in the text, so they need detokenize=True")

    def clone(self) -> "SamplingParams":
        """A checked copy that shares no list with this one."""
        return SamplingParams(**{f.name: getattr(self, f.name) for f in fields(SamplingParams)})

    def _copy_collections(self) -> None:
        if self.stop is not None:
            stops = [self.stop] if isinstance(self.stop, str) else checks.listed("stop", self.stop)
            self.stop = [checks.text("each stop", stop) for stop in stops]
            if "" in self.stop:
                raise ValueError("stop holds an empty string, which would match at once")
        if self.bad_words is not None:
            words = checks.listed("bad_words", self.bad_words)
            self.bad_words = [checks.text("each of bad_words", word) for word in words]
            if not all(map(str.strip, self.bad_words)):
                raise ValueError("bad_words holds an empty word")
        for name in ("stop_token_ids", "allowed_token_ids"):
            if getattr(self, name) is not None:
                ids = checks.listed(name, getattr(self, name))
                setattr(self, name, [checks.integer(f"each of {name}", i, 0) for i in ids])
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids is empty; pass None to allow every token")
        if self.logits_processors is not None:
            self.logits_processors = checks.listed("logits_processors", self.logits_processors)
            if not all(map(callable, self.logits_processors)):
                raise TypeError("logits_processors must be functions f(output_token_ids, logits)")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise TypeError("logit_bias must be a dict from token ids to numbers")
            self.logit_bias = {
                checks.integer("each key of logit_bias", token, 0): checks.number(
                    f"logit_bias[{token}]", bias, -1e9, 1e9
                )
                for token, bias in self.logit_bias.items()
            }

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name), field.default) for field in fields(self))
        changed = (f"{name}={value!r}" for name, value, default in values if value != default)
        return f"SamplingParams({', '.join(changed)})"


def _checking_keywords(init: Callable[..., None]) -> Callable[..., None]:
    """Adds a hint for a misspelt keyword, and accepts those of vLLM that change nothing."""
    names = [field.name for field in fields(SamplingParams)]

    @wraps(init)
    def checked(self: SamplingParams, **keywords: Any) -> None:
        if keywords.keys() - names:
            keywords = without_fixed(keywords, FIXED_IN_SAMPLING)
            checks.known_names("sampling parameter", keywords, names)
        init(self, **keywords)

    return checked


SamplingParams.__init__ = _checking_keywords(SamplingParams.__init__)  # type: ignore[method-assign]
