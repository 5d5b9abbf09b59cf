"""Watches a text for stop strings as it grows, and holds back what could be the start of one."""

from collections.abc import Collection

from nanoserve.sampling_params import SamplingParams
from nanoserve.text.codec import Codec, special_tokens_in

_FIRST_MARK = 0xD800  # the first surrogate


class StopStrings:
    """A stop string may spell a special token, which the text leaves out.

    While stops are searched for, a *mark* stands for such a token. Marks are lone surrogates, which
    no real text holds.
    """

    def __init__(self, tokenizer: Codec, params: SamplingParams, kept: Collection[int]) -> None:
        """`kept` are the special tokens that the text never leaves out."""
        self.marks: dict[int, str] = {}  # by token
        self._keep_stop = params.include_stop_str_in_output
        # From each string to search for, to the stop string as the user gave it.
        self._stops = {stop: stop for stop in params.stop or ()}
        self._held = ""  # the end of the text, while it could be the start of a stop string
        self._starts: dict[str, int] = {}  # for each stop, where in `_held` it could first start
        if params.skip_special_tokens:
            for stop in params.stop or ():
                self._stops[self._marked(tokenizer, stop, kept)] = stop

    def add(self, new: str, *, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that can be released now, and the stop string if one is complete."""
        text = self._held + new
        found = [(text.find(stop), len(stop), stop) for stop in self._stops if stop in text]
        if found and may_stop:
            start, length, stop = min(found)
            end = start + length if self._keep_stop else start
            return self._unmarked(text[:end]), self._stops[stop]
        starts = [unfinished_match(text, stop, self._starts.get(stop, 0)) for stop in self._stops]
        end = min(starts)
        self._starts = {stop: start - end for stop, start in zip(self._stops, starts, strict=True)}
        self._held = text[end:]
        return self._unmarked(text[:end]), None

    def held_text(self) -> str:
        return self._unmarked(self._held)

    def _marked(self, tokenizer: Codec, stop: str, kept: Collection[int]) -> str:
        marked = stop
        for token, spelling in special_tokens_in(tokenizer, stop):
            if token not in kept:
                mark = self.marks.setdefault(token, chr(_FIRST_MARK + len(self.marks)))
                marked = marked.replace(spelling, mark)
        return marked

    def _unmarked(self, text: str) -> str:
        for mark in self.marks.values():
            text = text.replace(mark, "")
        return text


def unfinished_match(text: str, stop: str, since: int = 0) -> int:
    """Where the longest end of `text` begins that more text could complete to `stop`."""
    at = text.find(stop[0], max(since, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
