"""Keeps text that spells a control token from becoming that token.

A chat template writes control tokens as text, in one string with the messages. So a web page in a
tool's result could write `<|im_end|>` too, and forge a turn. Before rendering, such a spelling gets
a *break*, which is a character that Unicode reserves for a program's own use. A copy of the
tokenizer looks for control tokens first and then drops the breaks, so only plain text remains.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import tokenizers

from nanoserve.text.tokenizer import Tokenizer

BREAK = "\U0010fffe"
_TRUSTED_ROLES = ("system", "developer", "assistant")
_LOOKS_LIKE_MARKUP = re.compile(r"<.+>|\[.+\]")


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = list(tokenizer._inner.get_added_tokens_decoder().values())
        self._pattern_for = lru_cache(8)(self._compile)

    def in_conversation(self, template: str) -> "Breaker":
        return Breaker(self._pattern_for(template))

    def _compile(self, template: str) -> re.Pattern[str]:
        """Matches the first character of each control token.

        Those are the special tokens, and ordinary added ones that the template uses as markup, such
        as Qwen's `</tool_response>`. Others, such as Gemma's `<table>`, are words of the language.
        """
        spellings = {
            token.content
            for token in self._added
            if token.special
            or (_LOOKS_LIKE_MARKUP.fullmatch(token.content) and token.content in template)
        }
        breakable = sorted(spelling for spelling in spellings if len(spelling) > 1)
        return re.compile(f"(?={_any_of(breakable)}).", re.DOTALL)

    @cached_property
    def dropping_breaks(self) -> Tokenizer:
        """The tokenizer for a text that has breaks."""
        original = self._tokenizer
        definition = json.loads(original._inner.to_str())
        for token in definition["added_tokens"]:
            token["normalized"] = False  # so it is looked for while the breaks are still there
        drop = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [drop, definition["normalizer"]] if definition["normalizer"] else [drop]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        model = definition["model"]
        special = set(original.all_special_tokens)
        if model["type"] == "Unigram":  # they are pieces too, and now lose to any other spelling
            model["vocab"] = [(x, -1e6 if x in special else score) for x, score in model["vocab"]]
        if "merges" in model:  # a vocabulary may also be able to put a token together from pieces
            model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in special]
        inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
        inner.encode_special_tokens = original._inner.encode_special_tokens
        return Tokenizer(inner, {}, {})


class Breaker:
    """Puts breaks into the parts of one conversation that other people may have written."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self.count = 0

    def messages(self, messages: list[Any]) -> list[Any]:
        return [self._message(message) for message in messages]

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Of a template's variables, only documents and tools come from elsewhere."""
        untrusted = {name: variables[name] for name in ("documents", "tools") if name in variables}
        return {**variables, **self.data(untrusted)}

    def _message(self, message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message  # it is refused later
        if message.get("role") not in _TRUSTED_ROLES:
            return self.data(message)
        calls = message.get("tool_calls")
        if isinstance(calls, list | tuple):
            return {**message, "tool_calls": [self._call(call) for call in calls]}
        return message

    def _call(self, call: Any) -> Any:
        """A model may copy a page's text into its arguments, where JSON's escapes can hide it."""
        function = call.get("function") if isinstance(call, Mapping) else None
        if isinstance(function, Mapping) and isinstance(function.get("arguments"), str):
            with suppress(ValueError, RecursionError):
                before = self.count
                arguments = self.data(json.loads(function["arguments"]))
                if self.count > before:
                    text = json.dumps(arguments, ensure_ascii=False)
                    call = {**call, "function": {**function, "arguments": text}}
        return self.data(call)

    def data(self, value: Any) -> Any:
        """A copy, with breaks in all its strings."""
        try:
            return self._with_breaks(value)
        except RecursionError:
            raise ValueError("the conversation or its tools are nested too deeply") from None

    def _with_breaks(self, value: Any) -> Any:
        if isinstance(value, str):
            text, count = self._pattern.subn(rf"\g<0>{BREAK}", value)
            self.count += count
            return text
        if isinstance(value, Mapping):
            return {self._with_breaks(key): self._with_breaks(x) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return [self._with_breaks(item) for item in value]
        return value


def with_plain_breaks(rendered: str) -> str:
    """A template's `tojson` may have written a break as an escape."""
    return rendered.replace(json.dumps(BREAK).strip('"'), BREAK)


def _any_of(words: Iterable[str]) -> str:
    """A regex for sorted words. It branches as a tree does, so a thousand cost what a few do."""
    words = list(words)
    if not words:
        return "(?!)"
    if words[0] == "":  # a word has ended, and longer ones start with it
        return ""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(words, lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
