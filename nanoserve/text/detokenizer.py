"""Turns tokens into text as they come.

A token's text depends on its neighbours: a character may span tokens, and a leading space is
dropped at the start of a text. So a short window of recent tokens is decoded, and what it gained is
the new text. Text is released only once no later token can take it back.
"""

from collections.abc import Collection, Sequence
from itertools import islice
from os.path import commonprefix

from nanoserve.sampling_params import SamplingParams
from nanoserve.text.codec import BROKEN, Codec, is_shown, standalone_text
from nanoserve.text.stop_strings import StopStrings

_CONTEXT = 8  # this many tokens are sure to include the start of a character
_LONGEST_WINDOW = 64


class Detokenizer:
    def __init__(
        self,
        tokenizer: Codec,
        prompt: Sequence[int],
        params: SamplingParams,
        kept: Collection[int] = (),  # special tokens that are never skipped
    ) -> None:
        self._kept = kept
        self.pieces: list[str] = []  # the released text
        self._tokenizer = tokenizer
        self._skip = params.skip_special_tokens
        self._stops = StopStrings(tokenizer, params, kept) if params.stop else None
        self._window: list[int] = []  # the latest tokens
        self._seen = ""  # the window's text, as far as it has been passed on
        self._settled = 0  # how many of the window's first tokens have had all their text passed on
        self._stopped = False
        shown_backwards = filter(self._is_shown, reversed(prompt))
        context = list(islice(shown_backwards, _CONTEXT))
        self._slide(context[::-1])

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Take the next token. Return the stop string that it completes, if any."""
        piece = standalone_text(self._tokenizer, token)
        if piece and self._is_whole:  # most tokens take this short way, with no decoding
            self._window = [token]
            self._seen = piece
            self._settled = 1
            return self._release(piece, may_stop=may_stop)
        if not self._is_shown(token):
            mark = self._stops.marks.get(token) if self._stops else None
            return self._release(mark, may_stop=may_stop) if mark else None
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        if not text.endswith(BROKEN):
            new = self._gain(self._final_text(text))
            self._slide(self._window)
        elif len(self._window) > _LONGEST_WINDOW:  # a run of bytes that never form characters
            new = self._gain(self._final_text(text)[:-1])
            self._slide(self._window)
            self._seen = self._seen[:-1]
            self._settled = 0
        else:
            new = self._gain(text.rstrip(BROKEN))
        return self._release(new, may_stop=may_stop)

    def finish(self) -> None:
        """No token follows: release what was held back."""
        if not self._stopped:
            rest = self._gain(self._final_text(self._tokenizer.decode(self._window)))
            held = self._stops.held_text() if self._stops else ""
            self.pieces.append(held + rest)
            self._stopped = True

    @property
    def _is_whole(self) -> bool:
        """Whether all the text so far has been passed on, and ends with a whole character."""
        return self._settled == len(self._window) and self._seen[-1:] != BROKEN

    def _final_text(self, text: str) -> str:
        """The window's text, corrected so that it starts with what was already passed on.

        The correction is for decoders that blank a whole run of bytes because of one bad byte.
        """
        if text.startswith(self._seen.rstrip(BROKEN)):
            return text
        return self._seen + self._tokenizer.decode(self._window[self._settled :])

    def _is_shown(self, token: int) -> bool:
        skip = self._skip and token not in self._kept
        return is_shown(self._tokenizer, token, skip_special_tokens=skip)

    def _slide(self, tokens: list[int]) -> None:
        """Keep the fewest last tokens that start with a whole character."""
        for count in range(1, _CONTEXT + 1):
            self._window = tokens[-count:]
            self._seen = self._tokenizer.decode(self._window)
            if not self._seen.startswith(BROKEN) or len(self._seen) < len(self._window):
                break
        self._settled = len(self._window)

    def _gain(self, text: str) -> str:
        """The part of the window's text that has not been passed on yet."""
        new = text[len(commonprefix([self._seen, text])) :]
        if new:
            self._seen = text
        return new

    def _release(self, new: str, *, may_stop: bool) -> str | None:
        """Release the text that cannot belong to a stop string. Return any stop that is found."""
        stop = None
        if self._stops:
            new, stop = self._stops.add(new, may_stop=may_stop)
        self.pieces.append(new)
        if stop is not None:
            self._stopped = True
        return stop
