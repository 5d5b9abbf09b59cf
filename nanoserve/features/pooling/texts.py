"""From the texts that a user gives to token ids, as the checkpoint's recipe has them written."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from nanoserve.features.pooling.recipe import Recipe
from nanoserve.session.inputs import InputProcessor
from nanoserve.session.tokenizing import PromptTooLongError
from nanoserve.support import checks
from nanoserve.text.control_tokens import ControlTokens, with_plain_breaks
from nanoserve.text.segments import Segments, encode_segments, start_of
from nanoserve.text.tokenizer import Tokenizer, template_source

AT_A_TIME = 256  # texts that the tokenizer gets together, and shares among its threads


@contextmanager
def blaming(noun: str, index: int) -> Iterator[None]:
    """An error then says which of the call's inputs has caused it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = type(error) if isinstance(error, PromptTooLongError) else ValueError
        raise (TypeError if isinstance(error, TypeError) else kind)(
            f"{noun} {index}: {error}"
        ) from None


class TextReader:
    """Reads the inputs of one call. Each is a text, a pair of texts, or token ids."""

    def __init__(
        self,
        inputs: InputProcessor,
        recipe: Recipe,
        control_tokens: ControlTokens | None,  # None lets a text spell them
        *,
        limit: int,
        truncate_to: int | None,
        prompt: str,
        template: str | None,
    ) -> None:
        self._inputs = inputs
        self._recipe = recipe
        self._control_tokens = control_tokens
        self._prompt = prompt
        self._template = template
        self._truncates = truncate_to is not None
        if self._truncates and recipe.cuts_start:
            raise ValueError("truncation_side='left' is not supported; shorten the texts yourself")
        self._limit = limit
        if truncate_to is not None and checks.integer("truncate_prompt_tokens", truncate_to) != -1:
            self._limit = min(checks.integer("truncate_prompt_tokens", truncate_to, 1), limit)

    def read(self, items: Sequence[Any], noun: str) -> list[Segments]:
        """A pair is a tuple."""
        read: list[Segments] = []
        for first in range(0, len(items), AT_A_TIME):
            waiting: dict[int, list[str]] = {}
            done: dict[int, Segments] = {}
            for index, item in enumerate(items[first : first + AT_A_TIME], first):
                with blaming(noun, index):
                    found = self._read_or_defer(item)
                if isinstance(found, Segments):
                    done[index] = found
                else:
                    waiting[index] = found
            if waiting:
                encoded = encode_segments(self._tokenizer, list(waiting.values()), self._limit)
                done.update(zip(waiting, encoded, strict=True))
            for index in sorted(done):
                with blaming(noun, index):
                    self._check(done[index], is_pair=isinstance(items[index], _Pair))
                read.append(done[index])
        return read

    @cached_property
    def prompt_length(self) -> int:
        """The tokens before each text, which some models leave out of their pooling."""
        if not self._prompt:
            return 0
        ids = self._tokenizer.encode(self._cased(self._prompt))
        return len(ids) - 1 if ids and ids[-1] in self._tokenizer.all_special_ids else len(ids)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._inputs.prompts.tokenizer

    def _cased(self, text: str) -> str:
        return text.lower() if self._recipe.lowercases else text

    def _read_or_defer(self, item: Any) -> Segments | list[str]:
        """Plain texts are returned as texts, to be tokenised together with others."""
        if not isinstance(item, str | _Pair):
            return self._given_ids(item)
        texts = [item] if isinstance(item, str) else list(item)
        for text in texts:
            if not checks.text("it", text):
                raise ValueError("it is empty; give at least one token")
        tokenizer = self._tokenizer
        texts = [self._cased(start_of(tokenizer, text, self._limit)) for text in texts]
        if self._control_tokens:
            breaker = self._control_tokens.in_conversation(self._template or "")
            texts = breaker.data(texts)
            tokenizer = self._control_tokens.dropping_breaks if breaker.count else tokenizer
        if self._template:
            return self._through_template(tokenizer, texts)
        texts[0] = self._cased(self._prompt) + texts[0]
        if tokenizer is self._tokenizer:
            return texts
        return encode_segments(tokenizer, [texts], self._limit)[0]

    def _given_ids(self, item: Any) -> Segments:
        if not isinstance(item, Iterable):
            raise TypeError(f"it must be text or token ids, not {checks.brief(item)}")
        ids = self._inputs.prompts.token_ids(item)
        if not ids:
            raise ValueError("it is empty; give at least one token")
        self._inputs.check_ids("it", ids)
        kept = ids[: self._limit]
        if len(kept) < len(ids) and ids[-1] in self._inputs.prompts.special_ids:
            kept[-1] = ids[-1]  # the model expects this end, and may pool it
        return Segments(np.array(kept, np.int32), len(kept), was_cut=len(kept) < len(ids))

    def _through_template(self, tokenizer: Tokenizer, texts: list[str]) -> Segments:
        """If it is too long, the longer text is cut, so that the template's own end stays."""
        roles = ["query", "document"] if len(texts) == 2 else ["user"]
        system = [{"role": "system", "content": self._prompt}] if self._prompt else []
        was_cut = False
        while True:
            messages = [{"role": role, "content": x} for role, x in zip(roles, texts, strict=True)]
            rendered = self._tokenizer.apply_chat_template(
                system + messages,
                tokenize=False,
                add_generation_prompt=self._recipe.add_generation_prompt,
                chat_template=self._template,
            )
            ids = tokenizer.encode(with_plain_breaks(rendered), add_special_tokens=False)
            if len(ids) <= self._limit or not self._truncates:
                return Segments(np.array(ids, np.int32), len(ids), was_cut)
            counts = [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
            longer = counts.index(max(counts))
            if len(texts[longer]) == 1:
                raise ValueError(
                    f"truncate_prompt_tokens={self._limit} leaves no room for the text"
                )
            was_cut = True
            # Once both are equally long, they share the loss.
            excess = len(ids) - self._limit
            lead = max(counts) - min(counts) if len(texts) == 2 else excess
            loss = min(excess, max(lead, excess // 2, 1))
            share = max(1 - loss / max(counts[longer], 1), 0.5)
            texts[longer] = texts[longer][: max(int(len(texts[longer]) * share), 1)]

    def _check(self, read: Segments, *, is_pair: bool) -> None:
        if len(read.ids) > self._limit or (read.was_cut and not self._truncates):
            what = "with its query, it" if is_pair else "it"
            raise PromptTooLongError(
                f"{what} is too long: more than the {self._limit} tokens that the model reads. "
                "Split it, or pass truncate_prompt_tokens=-1 to keep only its start"
            )
        if not len(read.ids):
            raise ValueError("it is empty; give at least one token")


class _Pair(tuple[Any, Any]):
    """A query and a document. A plain tuple is token ids."""


def in_order(name: str, given: Any) -> list[Any]:
    if isinstance(given, set | frozenset):
        raise TypeError(f"{name} must be a list, since the outputs follow its order, and not a set")
    return checks.listed(name, given)


def pairs_of(queries: Any, documents: Any) -> list[_Pair]:
    """One query with each document, or as many queries as documents."""
    queries = [queries] if isinstance(queries, str) else in_order("query", queries)
    documents = [documents] if isinstance(documents, str) else in_order("documents", documents)
    for index, query in enumerate(queries):
        if not checks.text(f"query {index}", query):
            raise ValueError(f"query {index} is empty; give at least one token")
    if len(queries) == 1:
        queries *= len(documents)
    if len(queries) != len(documents):
        raise ValueError(
            f"there are {len(queries)} queries and {len(documents)} documents; "
            "pass one query, or one for each document"
        )
    return [_Pair(pair) for pair in zip(queries, documents, strict=True)]


def pair_template(tokenizer: Tokenizer, chosen: str | None) -> str | None:
    """The chat template, if it has a place for a query and for a document."""
    if chosen is None and tokenizer.chat_template is None:
        return None
    source = template_source(tokenizer, chosen, has_tools=False)
    return source if "query" in source and "document" in source else None
