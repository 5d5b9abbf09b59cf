"""Reads a GBNF grammar as llama.cpp does, and states the same language in Lark.

llama.cpp matches one character at a time. llguidance first cuts the text into terminals, and makes
each as long as it can, so a terminal `[^\\n]+` would swallow the "." that has to follow it. Two
kinds of terminal cannot go wrong in that way: one that is the whole grammar, which is possible if
no rule is recursive, and single characters.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

_LAST_CHARACTER = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)  # no text has these
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_CHARACTER = re.compile(
    r'\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|\\([trn\\"\[\]-])|([^\\])'
)
_BLANK = re.compile(r"(?:[ \t]|#[^\r\n]*)*")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_COUNT = re.compile(r"[0-9]{1,9}")
_TOKEN_IDS = re.compile(r"<\[([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\]>")
_TOKEN_NAME = re.compile(r"<[^>]*>")
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class Characters:
    """One character from these ranges of code points, whose ends are included."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Tokens:
    ids: str  # as Lark lists them


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Repeat:
    item: "Item"
    least: int
    most: int | None


@dataclass(frozen=True)
class Group:
    alternatives: list[list["Item"]]


Item = Characters | Tokens | Reference | Repeat | Group


def gbnf_to_lark(text: str, tokens: Mapping[str, int | None]) -> str:
    """`tokens` has the ids of the tokens that the grammar names, as in `<think>`."""
    rules = _Reader(text, tokens).rules()
    rules = {name: _as_loop(name, body) for name, body in rules.items()}
    uses = _reachable(rules)
    has_tokens = any(isinstance(leaf, Tokens) for name in uses for leaf in _leaves(rules[name]))
    prefix = "rule" if has_tokens or _is_recursive(uses) else "TEXT"
    names = {name: f"{prefix}_{number}" for number, name in enumerate(uses)}
    lines = [f"{names[name]}: {_lark(rules[name], names)}" for name in uses]
    return "\n".join([f"start: {names['root']}", *lines])


def has_rules(lark: str) -> bool:
    """Whether a result of `gbnf_to_lark` needs the parser, and is not just one terminal."""
    return lark.startswith("start: rule")


class _Reader:
    def __init__(self, text: str, tokens: Mapping[str, int | None]) -> None:
        self._text = text
        self._tokens = tokens
        self._at = 0

    def rules(self) -> dict[str, Group]:
        rules = {}
        self._take(_BLANK_LINES)
        while self._at < len(self._text):
            name = self._need(_NAME, "the name of a rule")[0]
            self._take(_BLANK)
            if not self._skip("::="):
                self._fail("::=")
            self._take(_BLANK_LINES)
            rules[name] = self._alternatives(_BLANK)
            if self._next() not in ("\r", "\n", ""):
                self._fail("the end of the rule")
            self._take(_BLANK_LINES)
        return rules

    def _alternatives(self, blank: re.Pattern[str]) -> Group:
        """A new line ends a rule, except in brackets and after `|`."""
        alternatives = [self._sequence(blank)]
        while self._skip("|"):
            self._take(_BLANK_LINES)
            alternatives.append(self._sequence(blank))
        return Group(alternatives)

    def _sequence(self, blank: re.Pattern[str]) -> list[Item]:
        items: list[Item] = []
        while True:
            if items and (counts := self._counts(blank)):
                items[-1] = Repeat(items[-1], *counts)
            elif item := self._item():
                items.append(item)
            else:
                return items
            self._take(blank)

    def _item(self) -> Item | None:
        if self._skip('"'):
            letters: list[Item] = []
            while not self._skip('"'):
                code = self._character()
                letters.append(_characters([(code, code)]))
            return Group([letters])
        if self._skip("["):
            return self._character_class()
        if self._skip("."):
            return _characters([(0, _LAST_CHARACTER)])
        if self._skip("("):
            self._take(_BLANK_LINES)
            group = self._alternatives(_BLANK_LINES)
            return group if self._skip(")") else self._fail(")")
        if self._next() in ("<", "!"):
            return self._token()
        name = self._take(_NAME)
        return Reference(name[0]) if name else None

    def _character_class(self) -> Item:
        is_inverted = self._skip("^")
        ranges = []
        while not self._skip("]"):
            first = self._character()
            last = first
            if not self._text.startswith("-]", self._at) and self._skip("-"):
                last = self._character()
            ranges.append((first, last))
        if not ranges:
            return Group([[]])  # llama.cpp passes over an empty class
        return _characters(_gaps(ranges) if is_inverted else ranges)

    def _character(self) -> int:
        number, escaped, plain = self._need(_CHARACTER, "a character or a known escape").groups()
        return int(number[1:], 16) if number else ord(plain or _ESCAPES.get(escaped, escaped))

    def _token(self) -> Tokens:
        inverted = "^" if self._skip("!") else ""
        if ids := self._take(_TOKEN_IDS):
            return Tokens(inverted + ids[1])
        name = self._need(_TOKEN_NAME, "a token")[0]
        if self._tokens.get(name) is None:
            raise ValueError(f"the GBNF names {name[:100]}, which is no special token of the model")
        return Tokens(f"{inverted}{self._tokens[name]}")

    def _counts(self, blank: re.Pattern[str]) -> tuple[int, int | None] | None:
        for sign, counts in _REPEATS.items():
            if self._skip(sign):
                return counts
        if not self._skip("{"):
            return None
        self._take(blank)
        least = int(self._need(_COUNT, "a number")[0])
        most: int | None = least
        self._take(blank)
        if self._skip(","):
            self._take(blank)
            count = self._take(_COUNT)
            most = int(count[0]) if count else None
            self._take(blank)
        if most is not None and most < least:
            self._fail(f"a count of at least {least}")
        return (least, most) if self._skip("}") else self._fail("}")

    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _skip(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        if found:
            self._at += len(text)
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        if found:
            self._at = found.end()
        return found

    def _need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        return self._take(pattern) or self._fail(what)

    def _fail(self, expected: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        found = self._text[self._at : self._at + 20]
        raise ValueError(f"line {line} of the GBNF needs {expected}, and has {found!r}")


def _gaps(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The characters that are in none of the ranges."""
    gaps = []
    start = 0
    for first, last in sorted(ranges):
        if first <= last:
            gaps.append((start, min(first - 1, _LAST_CHARACTER)))
            start = max(start, last + 1)
    gaps.append((start, _LAST_CHARACTER))
    return [(first, last) for first, last in gaps if first <= last]


def _characters(ranges: list[tuple[int, int]]) -> Characters:
    return Characters(tuple(_gaps([*_gaps(ranges), _SURROGATES])))


def _as_loop(name: str, body: Group) -> Group:
    """`x ::= a x | b` becomes `a* b`. The parser's work for a loop does not grow with the text."""
    alternatives = body.alternatives
    match alternatives:
        case [[Repeat(Group(inner), 0, 1)]]:
            alternatives = [*inner, []]
        case [[*start, Repeat(Reference() as last, 0, 1)]]:
            alternatives = [[*start, last], start]
    again = [items[:-1] for items in alternatives if items[-1:] == [Reference(name)]]
    ends = [items for items in alternatives if items[-1:] != [Reference(name)]]
    return Group([[Repeat(Group(again), 0, None), Group(ends)]]) if again and ends else body


def _leaves(item: Item) -> Iterator[Item]:
    if isinstance(item, Repeat):
        yield from _leaves(item.item)
    elif isinstance(item, Group):
        for items in item.alternatives:
            for inner in items:
                yield from _leaves(inner)
    else:
        yield item


def _reachable(rules: dict[str, Group]) -> dict[str, list[str]]:
    """Each rule that the root leads to, with the rules that it uses."""
    uses: dict[str, list[str]] = {}
    waiting = ["root"]
    while waiting:
        name = waiting.pop()
        if name not in rules:
            raise ValueError(f"the GBNF has no rule named {name[:100]!r}")
        if name not in uses:
            uses[name] = [leaf.name for leaf in _leaves(rules[name]) if isinstance(leaf, Reference)]
            waiting += uses[name]
    return uses


def _is_recursive(uses: dict[str, list[str]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _lark(item: Item, names: dict[str, str]) -> str:
    match item:
        case Characters(()):
            return r"/[^\s\S]/"
        case Characters(((first, last),)) if first == last and chr(first).isalnum():
            return f'"{chr(first)}"'
        case Characters(ranges):
            spans = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges)
            return f"/[{spans}]/"
        case Tokens(ids):
            return f"<[{ids}]>"
        case Reference(name):
            return names[name]
        case Repeat(_, _, 0):
            return '""'
        case Repeat(inner, least, most):
            return f"({_lark(inner, names)}){{{least},{'' if most is None else most}}}"
        case Group(alternatives):
            sequences = (" ".join(_lark(inner, names) for inner in items) for items in alternatives)
            text = " | ".join(sequence or '""' for sequence in sequences)
            return f"({text})" if len(alternatives) > 1 else text
