"""Types for the prompts that are dicts, under vLLM's names. Calling one makes a plain dict."""

from typing import TypedDict


class _Options(TypedDict, total=False):
    cache_salt: str
    kv_boundary: int


class TextPrompt(_Options):
    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: list[int]
