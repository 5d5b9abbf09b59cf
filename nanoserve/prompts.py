"""The forms of a prompt: as users give it, under vLLM's names, and as the engine keeps it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

from nanoserve.request import Grammar
from nanoserve.text.replies import ReplyFormat


class _Options(TypedDict, total=False):
    cache_salt: str
    kv_boundary: int


class TextPrompt(_Options):
    """Calling a `TypedDict` makes a plain dict."""

    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: list[int]


@dataclass(frozen=True)
class LoRARequest:
    """Names a PEFT adapter. Only its files' content matters: the name and id are yours to use."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a folder or a hub id
    base_model_name: str | None = None  # as in vLLM; it is only a label too


class Adapter(Protocol):
    """Weights that a request adds to the model's."""

    @property
    def digest(self) -> str:
        """A hash of the weights, in hexadecimal."""


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    text: str | None
    ids: list[int]
    cache_salt: str = ""
    kv_boundary: int | None = None
    chunk_ends: tuple[int, ...] = ()  # of all its `chunks` but the last
    reply: ReplyFormat | None = None  # of a chat in which the model may reason or call tools
    adapter: Adapter | None = None
    priority: int = 0
    shares_output: bool = True  # as in `Request`
    # The rest is filled in when the prompt is checked, and by each feature's `prepare`.
    max_length: int = 0  # that a request for this prompt can reach
    stop_ids: frozenset[int] = frozenset()
    new_grammar: Callable[[], Grammar] | None = None  # each completion needs its own
    attachments: Mapping[type, Any] = field(default_factory=dict)  # for its requests


Prompt = str | Sequence[int] | Mapping[str, Any] | TokenizedPrompt
