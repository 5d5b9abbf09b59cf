"""Compiles grammars with llguidance, and holds each completion to one."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from os.path import commonprefix
from typing import NamedTuple

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from nanoserve.config import MAX_DRAFTS
from nanoserve.features.structured.distinct import Distinct, Scan
from nanoserve.features.structured.remote import Parcel, RemoteWalker
from nanoserve.features.structured.trial import try_within_limits
from nanoserve.features.structured.walker import (
    LIMITS,
    SPECIAL,
    Look,
    Path,
    Vocabulary,
    Walker,
    path_of,
)
from nanoserve.step import TokenMask
from nanoserve.text import sandbox
from nanoserve.text.tokenizer import Tokenizer

MAX_CHARACTERS = 1_000_000  # of all the grammars of a request, with those for its tools
SECONDS_PER_MASK = 0.1  # of the processor's time, on average
SECONDS_WITH_DRAFTS = 30  # a request's reserve if the masks of rejected drafts are counted too
_TOO_COMPLEX = "the structured output is too complex: "
_NO_TOKEN_LEFT = (
    "the structured output cannot go on: allowed_token_ids, bad_words, stop_token_ids or "
    "min_tokens ban every token that its grammar allows"
)


@dataclass(frozen=True)
class Form:
    """A compiled grammar, which its completions share."""

    new_walker: Callable[[], Walker | RemoteWalker]
    first: Look
    distinct: Distinct | None


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Requests differ in their stop tokens, so llguidance gets an EOS that no model has."""
        self._tokenizer = tokenizer
        source, self.end = _for_llguidance(tokenizer)
        try:
            encoder = LLTokenizer(source, max(vocab_size, self.end + 1), self.end)
        except ValueError as error:
            raise ValueError(
                f"structured output cannot use this model's tokenizer: {error}"
            ) from None
        texts = [_text_of(token, encoder) for token in range(encoder.vocab_size)]
        self._vocabulary = Vocabulary(encoder, texts)
        self._parcel = Parcel((texts, self.end))
        self._compiled = lru_cache(32)(self._compile)

    def special_id(self, marker: str) -> int | None:
        token = self._tokenizer._inner.token_to_id(marker) if marker else None
        is_special = token is not None and self._vocabulary.tokenizer.is_special_token(token)
        return token if is_special else None

    def matchers(self, grammar: str, stop_ids: frozenset[int]) -> Callable[[], "Matcher"]:
        """For the completions of one request."""
        if len(grammar) > MAX_CHARACTERS:
            raise ValueError(f"the schemas have more than {MAX_CHARACTERS:,} characters in all")
        return partial(Matcher, self._compiled(grammar), self._vocabulary, stop_ids, Allowance())

    def _compile(self, grammar: str) -> Form:
        """Other threads run meanwhile."""
        tried = try_within_limits(grammar, self._parcel)
        distinct = Distinct(tried.sets, self._vocabulary) if tried.sets else None
        if tried.may_be_ambiguous:
            remote = partial(RemoteWalker, Parcel(tried.grammar), self._parcel)
            return Form(remote, tried.first, distinct)
        compiled = LLMatcher(self._vocabulary.tokenizer, tried.grammar, log_level=0, limits=LIMITS)
        return Form(partial(Walker, compiled, self._vocabulary), tried.first, distinct)


def _text_of(token: int, encoder: LLTokenizer) -> bytes:
    if encoder.is_special_token(token):
        return SPECIAL + b"<%d>" % token
    text = encoder.decode_bytes([token])
    return b"" if text == b"<[%d]>" % token else text  # that stands for an id with no token


def _for_llguidance(tokenizer: Tokenizer) -> tuple[str, int]:
    """tokenizer.json with one more token to serve as EOS, and that token's id.

    Special tokens get names that no text has. Otherwise a forced text that spells one, such as the
    constant "<filename>", would be turned into that token, which no grammar allows in its place.
    """
    stated = json.loads(tokenizer._inner.to_str())
    names = dict[str, str]()
    for token in stated["added_tokens"]:
        text = token["content"]
        if token["special"] or (text.startswith("<") and text.endswith(">")):
            names[text] = f"<\U0010fffd{token['id']}>"
            token["content"] = names[text]
    model = stated["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(text, text): i for text, i in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [m for m in model["merges"] if names.keys().isdisjoint((*m, "".join(m)))]
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    copy = tokenizers.Tokenizer.from_str(json.dumps(stated))
    end = "<\U0010fffdend>"
    copy.add_special_tokens([end])
    return copy.to_str(), int(copy.token_to_id(end) or 0)


class Allowance:
    """The time for a request's masks. Every other request waits while they are computed.

    A mask is charged when the output reaches it, so that rejected drafts do not end the request.
    Their time needs a bound too, which is far wider.
    """

    def __init__(self) -> None:
        self._seconds: float = sandbox.MAX_SECONDS
        self._with_drafts: float = SECONDS_WITH_DRAFTS

    def look(self, walker: Callable[[], Walker | RemoteWalker], path: Path) -> Look:
        if min(self._seconds, self._with_drafts) < 0:
            return Look(b"", error=f"its masks take over {SECONDS_PER_MASK} seconds each")
        look = walker().look(path)
        spent = min(look.seconds, sandbox.MAX_SECONDS)
        self._with_drafts = min(self._with_drafts + SECONDS_PER_MASK - spent, SECONDS_WITH_DRAFTS)
        return look

    def charge(self, seconds: float) -> None:
        if self._seconds >= 0:
            self._seconds = min(self._seconds + SECONDS_PER_MASK - seconds, sandbox.MAX_SECONDS)


class Position(NamedTuple):
    """What the grammar allows after some tokens. It depends on those tokens alone."""

    scan: Scan
    bits: bytes = b""  # unless there are forced tokens
    may_end: bool = False
    forced: tuple[int, ...] = ()
    error: str | None = None  # why its mask could not be found, in which case it allows nothing
    seconds: float | None = None  # that its mask took, if it needed one


class Matcher:
    """A `Grammar`. It walks ahead through drafts, and back again if they are rejected."""

    def __init__(
        self, form: Form, vocabulary: Vocabulary, stop_ids: frozenset[int], allowance: Allowance
    ) -> None:
        self._form = form
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._allowance = allowance
        self._end = vocabulary.tokenizer.eos_token
        self._mask_bytes = len(form.first.bits)
        self._output = b""  # as a path
        self._ahead: list[int] = []  # the drafts that have been looked at
        # The places after the output, and after each of those drafts.
        self._places = [self._place(form.first, None, Scan())]
        self._failure: str | None = None
        self._dead_ends: set[tuple[int, ...]] = set()  # by the drafts that lead to them

    @property
    def error(self) -> str | None:
        failure = self._failure or self._places[0].error
        return failure or (_NO_TOKEN_LEFT if () in self._dead_ends else None)

    def mask(self, drafts: Sequence[int], base_mask: TokenMask | None) -> TokenMask | None:
        place = self._seek(drafts)
        allowed = base_mask.allowed if base_mask else ()
        if self._failure or self._places[0].error:
            return TokenMask(allowed, (), bytes(self._mask_bytes))
        if place is None:
            return base_mask  # that draft will be rejected, and this sample with it
        bits = bytearray(place.bits or self._mask_bytes)
        for token in place.forced[:1]:
            _put(bits, token, True)
        for token in self._stop_ids:
            _put(bits, token, place.may_end)
        for token in base_mask.banned if base_mask else ():
            _put(bits, token, False)
        if bits.count(0) == len(bits) or (allowed and not any(_has(bits, t) for t in allowed)):
            self._dead_ends.add(tuple(drafts))
        return TokenMask(allowed, (), bytes(bits))

    def advance(self, token: int) -> bool:
        place = self._seek([token])
        if place is None:
            self._failure = self.error or f"the grammar was given the token {token} unasked"
            return False
        if place.seconds is not None:
            self._allowance.charge(place.seconds)
        self._output += path_of([token])
        del self._ahead[0]
        del self._places[0]
        self._dead_ends = {drafts[1:] for drafts in self._dead_ends if drafts[:1] == (token,)}
        return place.may_end and place.bits.count(0) == len(place.bits)

    def forced(self) -> list[int]:
        """The tokens that must come next. No mask allows any others in their place."""
        tokens: list[int] = []
        while len(tokens) < MAX_DRAFTS and (place := self._seek(tokens)) and place.forced:
            tokens += place.forced
        return tokens

    @cached_property
    def _walker(self) -> Walker | RemoteWalker:
        """It holds a copy of the grammar's lexer, which a request that waits should not."""
        return self._form.new_walker()

    def _seek(self, drafts: Sequence[int]) -> Position | None:
        """The place after these drafts. None if the grammar does not allow them, or has failed."""
        kept = len(commonprefix([self._ahead, list(drafts)]))
        if kept < len(drafts):
            del self._ahead[kept:]
            del self._places[kept + 1 :]
        for token in drafts[kept:]:
            place = self._places[-1]
            is_allowed = token == place.forced[0] if place.forced else _has(place.bits, token)
            if self._failure or not is_allowed or token in self._stop_ids:
                return None
            self._ahead.append(token)
            self._places.append(self._after(place, token))
        return None if self._failure else self._places[len(drafts)]

    def _after(self, place: Position, token: int) -> Position:
        """The token is the last of those ahead."""
        distinct = self._form.distinct
        scan = distinct.after(place.scan, token) if distinct else place.scan
        if place.forced[1:]:
            return Position(scan, forced=place.forced[1:])
        look = self._allowance.look(lambda: self._walker, self._output + path_of(self._ahead))
        if look.error:
            return Position(scan, error=_TOO_COMPLEX + look.error, seconds=look.seconds)
        return self._place(look, token, scan)._replace(seconds=look.seconds)

    def _place(self, look: Look, previous: int | None, scan: Scan) -> Position:
        if forced := self._forced_tokens(look, previous):
            return Position(scan, forced=tuple(forced))
        allowed = int.from_bytes(look.bits, "little") & ~(1 << self._end)
        if self._form.distinct:
            scan = self._form.distinct.at(scan, allowed)
            allowed &= ~self._form.distinct.banned(scan)
        if allowed.bit_count() == 1 and not look.may_end:  # such as a special token
            return Position(scan, forced=(allowed.bit_length() - 1,))
        return Position(scan, allowed.to_bytes(self._mask_bytes, "little"), look.may_end)

    def _forced_tokens(self, look: Look, previous: int | None) -> list[int]:
        """The forced text is cut as the tokenizer would cut it, since the model knows that best."""
        if not look.settled:
            return []
        texts = self._vocabulary.texts
        encode = self._vocabulary.tokenizer.tokenize_bytes
        tokens = []
        if previous is not None and not texts[previous].startswith(SPECIAL):
            tokens = encode(texts[previous] + look.forced)
        tokens = tokens[1:] if tokens[:1] == [previous] else encode(look.forced)
        length = 0
        for count, token in enumerate(tokens):
            if not look.forced.startswith(texts[token], length, look.settled):
                return tokens[:count]
            length += len(texts[token])
        return tokens


def _has(bits: bytes | bytearray, token: int) -> bool:
    return token >> 3 < len(bits) and bool(bits[token >> 3] >> (token & 7) & 1)


def _put(bits: bytearray, token: int, is_set: bool) -> None:
    bits[token >> 3] &= ~(1 << (token & 7))
    if is_set:
        bits[token >> 3] |= 1 << (token & 7)
