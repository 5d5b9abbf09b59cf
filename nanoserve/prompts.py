"""What goes with a prompt, under vLLM's names. Calling a `TypedDict` makes a plain dict."""

import os
from dataclasses import dataclass
from typing import TypedDict


class _Options(TypedDict, total=False):
    cache_salt: str
    kv_boundary: int


class TextPrompt(_Options):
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
