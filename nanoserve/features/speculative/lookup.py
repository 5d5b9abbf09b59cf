"""Finds where a request's last tokens have occurred before, and guesses what followed them there.

It searches the request's own tokens, and the recent answers that have the same `cache_salt`. Tokens
are kept as the characters of a string, which Python searches so quickly that no index is needed.
"""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from nanoserve.features.speculative.odds import Draft
from nanoserve.request import Request

LONGEST_MATCH = 32
ANSWER_TOKENS = 2**15  # that are remembered for each salt
MOST_SALTS = 64
PROMPT_END = 4  # tokens of a prompt that are kept with its answer, to find that answer's start
_SEPARATOR = chr(sys.maxunicode)  # between two answers


class _Match(NamedTuple):
    length: int
    end: int  # where the text goes on


class Lookup:
    def __init__(self, *, across_requests: bool) -> None:
        self._across_requests = across_requests
        self._texts: dict[str, str] = {}  # of running requests, by id
        self._answers: OrderedDict[str, str] = OrderedDict()  # by salt, the stalest first

    def guess(self, request: Request, after: Sequence[int], most: int) -> list[Draft]:
        """Up to `most` tokens that may follow the request's tokens and the drafts `after` them."""
        known = self._texts.get(request.id, "")
        known += _as_text(request.tokens[len(known) :])
        self._texts[request.id] = known
        text = known + _as_text(after)
        ending = text[-LONGEST_MATCH:]

        match = _longest_match(text, ending, longer_than=0)
        answers = self._answers.get(request.cache_salt, "")
        elsewhere = _longest_match(answers, ending, longer_than=match.length)
        following = answers[elsewhere.end : elsewhere.end + most].partition(_SEPARATOR)[0]
        is_elsewhere = bool(elsewhere.length and following)
        if is_elsewhere:
            match = elsewhere
        elif match.length:
            # If the match is near the end, the text is repeating, so the guess repeats too.
            following = (text[match.end : match.end + most] * most)[:most]
        else:
            return []

        is_greedy = request.params.temperature == 0
        drafts = []
        for length, character in enumerate(following, match.length):
            size_class = min(length, 2 + length.bit_length())  # 1 to 5, 6 from 8 on, 7 from 16 on
            kind = ("lookup", size_class, is_elsewhere, is_greedy)
            drafts.append(Draft(ord(character), kind, first_guess=length / (length + 4)))
        return drafts

    def release(self, request: Request) -> None:
        self._texts.pop(request.id, None)
        has_answer = request.finish_reason in ("stop", "length") and request.output_length > 1
        if not (self._across_requests and has_answer and request.shares_output):
            return
        start = max(request.prompt_length - PROMPT_END, len(request.tokens) - ANSWER_TOKENS, 0)
        earlier = self._answers.pop(request.cache_salt, "")
        answers = earlier + _as_text(request.tokens[start:]) + _SEPARATOR
        self._answers[request.cache_salt] = answers[-ANSWER_TOKENS:]
        if len(self._answers) > MOST_SALTS:
            self._answers.popitem(last=False)

    def forget_answers(self) -> None:
        self._answers.clear()


def _as_text(tokens: Sequence[int]) -> str:
    """An id too large for a character becomes the id 0, which can only spoil a draft."""
    return "".join([chr(token) if token < sys.maxunicode else "\0" for token in tokens])


def _longest_match(text: str, ending: str, longer_than: int) -> _Match:
    """The last place with the longest end of `ending` and something after it; or the length 0.

    A longer match is also a shorter one, so it cannot end later. The text is thus passed only once.
    """
    best = _Match(0, 0)
    length = longer_than + 1
    end = len(text) - 1
    while length <= len(ending):
        start = text.rfind(ending[-length:], 0, end)
        if start < 0:
            break
        end = start + length
        best = _Match(length, end)
        length += 1
    return best
