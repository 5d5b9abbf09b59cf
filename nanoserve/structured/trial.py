"""Rewrites a request's grammars for llguidance, and tries them, in a worker process with limits.

llguidance follows references by recursion, and has no bound on the time to compile. So a long chain
of rules could overflow the engine's stack, and a short regex could fill its memory. Our own
rewriting of schemas can take exponential time too.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from llguidance import LLMatcher

from nanoserve.structured import remote
from nanoserve.structured.forms import CLOSED
from nanoserve.structured.gbnf import gbnf_to_lark, has_rules
from nanoserve.structured.schemas.writer import Writer
from nanoserve.structured.walker import LIMITS, NO_FORCING, Look, Vocabulary, Walker, cause_of
from nanoserve.text import sandbox

MAX_RIVALS = 32  # a schema with more alternative arrays and objects is followed in a worker
_STACK_BYTES = 1 << 20  # an eighth of what a thread of the engine usually has
_PYTHON_FRAMES = 3000


class Tried(NamedTuple):
    grammar: str  # as llguidance takes it
    may_be_ambiguous: bool
    first: Look


def try_within_limits(grammar: str, vocabulary: remote.Parcel) -> Tried:
    answer, problem = remote.ask(__file__, vocabulary, grammar)
    if problem:
        raise ValueError(
            f"the structured output is too complex to compile in {sandbox.MAX_SECONDS} seconds and "
            f"{sandbox.MAX_MEGABYTES} MB, or its rules refer to each other in too long a chain"
        )
    if isinstance(answer, str):
        raise ValueError(f"the structured output is not valid or not supported: {answer}")
    return Tried(*answer)


def _try(vocabulary: Vocabulary, given: str) -> tuple[str, bool, Look] | str:
    """The fields of `Tried`, or the grammar's fault."""
    top, *named = json.loads(given)["grammars"]
    grammars = [{"lark_grammar": NO_FORCING + top["lark_grammar"]}]
    may_be_ambiguous = False
    try:
        for each in named:
            rewritten, is_risky = _rewrite(each)
            grammars.append({"name": each["name"], **rewritten})
            may_be_ambiguous |= is_risky
    except ValueError as error:
        return str(error)
    grammar = json.dumps({"grammars": grammars})
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(_first_look, grammar, vocabulary).result()
    return first.error or (grammar, may_be_ambiguous, first)


def _rewrite(grammar: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """A grammar of `forms.py` in llguidance's terms, and whether it may be very ambiguous."""
    if "gbnf" in grammar:
        lark = gbnf_to_lark(grammar["gbnf"], grammar["tokens"])
        return {"lark_grammar": lark}, has_rules(lark)
    if "lark" in grammar:
        return {"lark_grammar": grammar["lark"]}, True
    if "json_schema" not in grammar:
        return grammar, False
    given = grammar["json_schema"]
    writer = Writer(given, given[CLOSED])
    schema = writer.write()
    schema["x-guidance"] = given["x-guidance"]
    if writer.has_free_keys:  # with \u, "\u0061" could pass for a key other than "a"
        schema["x-guidance"]["json_allowed_escapes"] = 'nrbtf\\"'
    return {"json_schema": schema}, writer.rivals > MAX_RIVALS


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
