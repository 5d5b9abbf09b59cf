"""What the replies to one prompt look like. The end of the prompt tells where they start."""

import string
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count, repeat

import xxhash

from nanoserve.features.structured import formats
from nanoserve.features.structured.formats import ReasoningFormat
from nanoserve.features.structured.parser import Calling, Layout, Parser
from nanoserve.sampling_params import SamplingParams
from nanoserve.text.codec import special_tokens_in
from nanoserve.text.token_bytes import token_bytes
from nanoserve.text.tokenizer import Tokenizer

_LETTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class Replies:
    """A `ReplyFormat`."""

    layout: Layout
    markers: frozenset[int]
    token_bytes: Callable[[int], bytes]

    def parser(self, prompt: Sequence[int], index: int, params: SamplingParams) -> Parser:
        return Parser(self.layout, _call_ids(prompt, index), params)

    def reasoning_tokens(self, output: Sequence[int], ending: str, params: SamplingParams) -> int:
        """The text is made again from each token's bytes, to know where each token stands."""
        if self.layout.reasoning is None:
            return 0
        pieces = list(map(self.token_bytes, output))
        text = b"".join(pieces).decode(errors="surrogateescape")
        parser = Parser(self.layout, repeat("call"), params)
        parser.feed(text, ending)
        offsets = [0, *accumulate(map(len, pieces))]  # of each token, and of the end
        total = 0
        for span in parser.reasoning_spans:
            start, end = (len(text[:at].encode(errors="surrogateescape")) for at in span)
            first = bisect_left(offsets, start)
            last = bisect_right(offsets, end) - 1
            total += last - first  # the tokens that lie wholly within the span
            if start < end:  # and those that hold a part of a marker too
                total += sum(offsets[i] != at for i, at in ((first, start), (last, end)))
        return total


def _call_ids(prompt: Sequence[int], index: int) -> Iterator[str]:
    """Nine letters or digits, as Mistral's templates demand. Each turn's prompt gives other ids."""
    seed = xxhash.xxh3_64_intdigest(array("i", [*prompt, index]).tobytes())
    for number in count():
        digest = xxhash.xxh3_128_digest(b"%d" % number, seed)
        yield "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest[:9])


def replies_to(
    tokenizer: Tokenizer,
    reasoning: ReasoningFormat | None,
    calling: Calling | None,
    begun: str | None,  # the text of the message that the reply continues
    prompt: str,
) -> Replies | None:
    """None if a reply is all content."""
    layout = Layout(reasoning=reasoning, calling=calling)
    if layout.has_channels:
        layout = _within_message(layout, begun, prompt)
    elif reasoning:
        layout = _within_reasoning(layout, reasoning, begun or "", prompt.rstrip())
    markers = list(calling[1].markers) if calling else []
    if layout.reasoning:
        markers += layout.reasoning.markers
    ids = frozenset(token for token, _ in special_tokens_in(tokenizer, " ".join(markers)))
    return Replies(layout, ids, partial(token_bytes, tokenizer)) if markers else None


def _within_reasoning(layout: Layout, form: ReasoningFormat, begun: str, prompt: str) -> Layout:
    if prompt.endswith(form.closer) or form.closer in begun:  # the reasoning is over
        return replace(layout, reasoning=None)
    opener = form.opener + form.label
    return replace(layout, is_reasoning=prompt.endswith(opener) or opener in begun)


def _within_message(layout: Layout, begun: str | None, prompt: str) -> Layout:
    """If the prompt ends within one of gpt-oss's messages, the reply starts with no header."""
    if begun is None and not prompt.endswith(formats.MESSAGE):
        return layout
    last = prompt.rpartition(formats.START)[2].rpartition(formats.END)[2]
    header, marker, _ = last.rpartition(formats.MESSAGE)
    if not marker and any(marker in (begun or "") for marker in formats.HEADER_MARKERS):
        return layout
    is_reasoning = formats.is_analysis(header)
    return replace(layout, is_reasoning=is_reasoning, is_answering=not is_reasoning)
