"""Rewrites a request's grammars for llguidance, and tries them, in a worker process with limits.

llguidance follows references by recursion, and has no bound on the time to compile. So a long chain
of rules could overflow the engine's stack, and a short regex could fill its memory. Our own
rewriting of schemas can take exponential time too.
"""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from llguidance import LLMatcher

from nanoserve.features.structured import remote
from nanoserve.features.structured.distinct import SHORT_ESCAPES, Items
from nanoserve.features.structured.forms import CLOSED
from nanoserve.features.structured.gbnf import gbnf_to_lark, has_rules
from nanoserve.features.structured.schemas.writer import Writer
from nanoserve.features.structured.walker import (
    LIMITS,
    NO_FORCING,
    Look,
    Vocabulary,
    Walker,
    cause_of,
)
from nanoserve.text import sandbox

MAX_RIVALS = 32  # a schema with more alternative arrays and objects is followed in a worker
_STACK_BYTES = 1 << 20  # an eighth of what a thread of the engine usually has
_PYTHON_FRAMES = 3000
_PASSED_A_LIMIT = re.compile(r"Current row has \d+ items|Too many items")  # in llguidance's words


class Tried(NamedTuple):
    grammar: str  # as llguidance takes it
    may_be_ambiguous: bool
    sets: dict[str, str]  # as `Distinct` takes them
    first: Look


def try_within_limits(grammar: str, vocabulary: remote.Parcel) -> Tried:
    answer, problem = remote.ask(__file__, vocabulary, grammar)
    if problem:
        raise ValueError(
            f"the structured output is too complex to compile in {sandbox.MAX_SECONDS} seconds and "
            f"{sandbox.MAX_MEGABYTES} MB, or its rules refer to each other in too long a chain"
        )
    if isinstance(answer, str) and _PASSED_A_LIMIT.search(answer):
        raise ValueError(f"the structured output is too complex: {answer}")
    if isinstance(answer, str):
        raise ValueError(f"the structured output is not valid or not supported: {answer}")
    return Tried(*answer)


def _try(vocabulary: Vocabulary, given: str) -> tuple[str, bool, dict[str, str], Look] | str:
    """The fields of `Tried`, or the grammar's fault."""
    top, *named = json.loads(given)["grammars"]
    try:
        rewriting = _Rewriting(named, plain_keys=set())
        # A set is found by its key, so a key that also has other arrays cannot have one.
        while shared := {key for key, kinds in rewriting.arrays.items() if len(kinds) > 1}:
            rewriting = _Rewriting(named, rewriting.plain_keys | shared)
    except ValueError as error:
        return str(error)
    sets = {key: items for key, kinds in rewriting.arrays.items() for items in kinds if items}
    top = {"lark_grammar": NO_FORCING + top["lark_grammar"]}
    grammar = json.dumps({"grammars": [top, *rewriting.grammars]})
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(_first_look, grammar, vocabulary).result()
    return first.error or (grammar, rewriting.may_be_ambiguous, sets, first)


class _Rewriting:
    """The grammars of `forms.py` in llguidance's terms."""

    def __init__(self, named: list[dict[str, Any]], plain_keys: set[str]) -> None:
        self.plain_keys = plain_keys
        self.may_be_ambiguous = False
        self.arrays: dict[str, set[str | None]] = {}
        self.grammars = [{"name": each["name"], **self._rewrite(each)} for each in named]

    def _rewrite(self, grammar: dict[str, Any]) -> dict[str, Any]:
        if "gbnf" in grammar:
            lark = gbnf_to_lark(grammar["gbnf"], grammar["tokens"])
            self.may_be_ambiguous |= has_rules(lark)
            return {"lark_grammar": lark}
        if "lark" in grammar:
            self.may_be_ambiguous = True
            return {"lark_grammar": grammar["lark"]}
        if "json_schema" in grammar:
            return {"json_schema": self._schema(grammar["json_schema"])}
        return grammar

    def _schema(self, given: dict[str, Any]) -> dict[str, Any]:
        options = given["x-guidance"]
        is_spaced = "whitespace_pattern" in options
        writer = Writer(
            given,
            given[CLOSED],
            may_be_set=lambda key: not is_spaced and key not in self.plain_keys,
            count_values=lambda item: Items(item).count(),
        )
        schema = writer.write()
        self.may_be_ambiguous |= writer.rivals > MAX_RIVALS
        for key, kinds in writer.arrays.items():
            self.arrays.setdefault(key, set()).update(kinds)
        # With \u, "\u0061" could pass for a key or an item other than "a".
        if writer.has_free_keys or any(map(any, writer.arrays.values())):
            options = options | SHORT_ESCAPES
        return schema | {"x-guidance": options}


def _first_look(grammar: str, vocabulary: Vocabulary) -> Look:
    compiled = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=LIMITS)
    first = Walker(compiled, vocabulary).look(b"")
    # Some grammars cannot go back over a token, which drafts need. Only trying shows that.
    allowed = int.from_bytes(first.bits, "little") & ~(1 << vocabulary.tokenizer.eos_token)
    if allowed and not first.error:
        compiled.consume_token((allowed & -allowed).bit_length() - 1)
        compiled.rollback(1)
    return first._replace(error=cause_of(compiled)) if compiled.is_error() else first


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    sys.setrecursionlimit(_PYTHON_FRAMES)
    remote.work(_try)
