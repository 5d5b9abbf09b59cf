"""Gives worker processes the model's vocabulary, and follows risky grammars in one of them.

llguidance bounds the items that its parser keeps for one mask, but not the work of finding them:
for an ambiguous grammar of 15 KB that can take minutes, and nothing can interrupt it. So a grammar
that may be ambiguous is followed in a process that has limits. A job says all that a fresh worker
needs, so the other completions lose nothing when a worker ends.
"""

import pickle
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from types import SimpleNamespace
from typing import Any, TypeVar
from uuid import uuid4

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from nanoserve.features.structured.walker import LIMITS, Look, Path, Vocabulary, Walker
from nanoserve.text import sandbox

T = TypeVar("T")
_LACKING = "lacks the vocabulary or the grammar"
_finished: deque[str] = deque(maxlen=4096)  # completions that a worker can forget


@dataclass(frozen=True)
class Parcel:
    """Something large that a worker keeps, so that most jobs need only its name."""

    content: Any
    name: str = field(default_factory=lambda: uuid4().hex)

    @cached_property
    def label(self) -> "Parcel":
        return Parcel(None, self.name)


class _Lacking(Exception):
    """The worker has not been sent a parcel yet."""


class _Shelf:
    """A worker's most recently used things of one kind."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.things: OrderedDict[str, Any] = OrderedDict()

    def get(self, name: str, make: Callable[[], T]) -> T:
        if name not in self.things:
            self.things[name] = make()
        self.things.move_to_end(name)
        if len(self.things) > self._size:
            self.things.popitem(last=False)
        thing: T = self.things[name]
        return thing

    def unpack(self, parcel: Parcel, make: Callable[[Any], T]) -> T:
        if parcel.content is None and parcel.name not in self.things:
            raise _Lacking
        return self.get(parcel.name, lambda: make(parcel.content))


_vocabularies = _Shelf(2)
_grammars = _Shelf(32)
_walkers = _Shelf(1024)


def ask(script: str, *arguments: Any) -> tuple[Any, str]:
    """As `sandbox.ask_worker`. The content of a parcel is sent only if the worker lacks it."""
    labels = tuple(each.label if isinstance(each, Parcel) else each for each in arguments)
    answer = sandbox.ask_worker(script, pickle.dumps(labels))
    return sandbox.ask_worker(script, pickle.dumps(arguments)) if answer[1] == _LACKING else answer


def work(function: Callable[..., Any]) -> None:
    """In a worker: answer the jobs of `ask`. Their first argument is a vocabulary's parcel."""

    def answer(parcel: Parcel, *arguments: Any) -> tuple[Any, str]:
        try:
            return function(_vocabularies.unpack(parcel, _vocabulary), *arguments), ""
        except _Lacking:
            return None, _LACKING
        except (MemoryError, RecursionError):
            return None, sandbox.CRASHED

    sandbox.work(answer)


def _vocabulary(content: tuple[list[bytes], int]) -> Vocabulary:
    texts, end = content
    # A worker only computes masks, so its tokenizer needs no way to encode.
    stated = SimpleNamespace(tokens=texts, eos_token_id=end, bos_token_id=None)
    with sandbox.setting_up():
        return Vocabulary(LLTokenizer(TokenizerWrapper(stated)), texts)


class RemoteWalker:
    """Stands for a `Walker` in a worker."""

    def __init__(self, grammar: Parcel, vocabulary: Parcel) -> None:
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._name = uuid4().hex
        weakref.finalize(self, _finished.append, self._name)

    def look(self, path: Path) -> Look:
        finished = []
        with suppress(IndexError):
            while True:
                finished.append(_finished.pop())
        job = (self._vocabulary, self._grammar, self._name, path, finished)
        look, problem = ask(__file__, *job)
        if problem == sandbox.CRASHED:  # other completions may have taken the memory
            look, problem = ask(__file__, *job)
        return Look(b"", error=f"one token's mask {problem}", seconds=inf) if problem else look


def _look(
    vocabulary: Vocabulary, grammar: Parcel, name: str, path: Path, finished: list[str]
) -> Look:
    def compile_text(text: str) -> LLMatcher:
        return LLMatcher(vocabulary.tokenizer, text, log_level=0, limits=LIMITS)

    for other in finished:
        _walkers.things.pop(other, None)
    walker = _walkers.get(name, lambda: Walker(_grammars.unpack(grammar, compile_text), vocabulary))
    return walker.look(path)


if __name__ == "__main__":
    work(_look)
