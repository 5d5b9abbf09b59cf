"""Gives each prompt its adapter, and keeps the prefix cache of each adapter apart."""

from collections.abc import Callable
from typing import Any

from nanoserve.prompts import LoRARequest
from nanoserve.request import Adapter
from nanoserve.support import checks

OpenAdapter = Callable[[LoRARequest | None], Adapter | None]  # a seam. None asks for the default


def no_adapters(request: LoRARequest | None) -> None:
    if request is not None:
        raise ValueError("lora_request needs an Engine that was made with enable_lora=True")


def adapters_for(given: Any, prompts: int, open_adapter: OpenAdapter) -> list[Adapter | None]:
    """`given` is the `lora_request` keyword: one for all prompts, or one for each."""
    each = given if isinstance(given, list | tuple) else [given] * prompts
    if len(each) != prompts:
        raise ValueError(
            f"there are {prompts} prompts and {len(each)} in lora_request; "
            "pass one LoRARequest, or one for each prompt"
        )
    opened: dict[int, Adapter | None] = {}
    for request in each:
        if id(request) not in opened:
            if open_adapter is not no_adapters and not isinstance(request, LoRARequest | None):
                raise TypeError(f"lora_request must be a LoRARequest, not {checks.brief(request)}")
            opened[id(request)] = open_adapter(request)
    return [opened[id(request)] for request in each]


def salted(cache_salt: str, adapter: Adapter | None) -> str:
    """No other pair gives the same text, so no salt of a user's can pass for an adapter."""
    return (f"\0{adapter.digest}" if adapter else "") + cache_salt.replace("\0", "\0\0")
