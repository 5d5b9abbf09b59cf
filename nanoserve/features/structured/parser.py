"""Divides a reply into reasoning, content and tool calls while it is being written.

A stream cannot take anything back. So a call is held until it is whole, and is content after all if
it is misspelt beyond repair. Only where a grammar vouches for a call is it passed on as it comes.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Literal

from nanoserve.features.structured import formats
from nanoserve.features.structured.calls import CallReader
from nanoserve.features.structured.cursor import Cursor, MisspeltError, Waiting, at_once, discard
from nanoserve.features.structured.formats import ReasoningFormat, ToolFormat
from nanoserve.features.structured.prose import Prose
from nanoserve.features.structured.tools import ANNOTATIONS, ToolSet
from nanoserve.features.structured.values import ValueReader
from nanoserve.outputs import Part, PartKind
from nanoserve.sampling_params import SamplingParams

Calling = tuple[ToolSet, ToolFormat]

_MENTION = re.compile(formats.MENTION)
_HEADER_WORDS = re.compile(
    r"(\s*(<\|\w+\|>(assistant|analysis|commentary|final|json)?|to=\S*?(?=[\s<{]|$)))*\s*(json)?"
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the replies to one prompt may hold, and where in them the prompt ends."""

    reasoning: ReasoningFormat | None = None
    is_reasoning: bool = False  # the prompt has opened the reasoning already
    is_answering: bool = False  # the prompt ends within gpt-oss's message to the user
    calling: Calling | None = None

    @property
    def has_channels(self) -> bool:
        return self.reasoning == formats.CHANNELS or bool(self.calling and self.calling[1].channels)

    def is_enforced(self, params: SamplingParams) -> bool:
        """Whether a grammar holds the reply."""
        has_form = params.structured_outputs is not None
        return has_form or bool(self.calling and self.calling[0].enforced)

    def may_wrap_answer(self, params: SamplingParams) -> bool:
        """Whether the answer may follow an opener, where SmolLM3 puts it after reasoning.

        A mask that allowed only calls there would turn the answer into a call. But the answer's
        keys must tell it from one.
        """
        wanted = params.structured_outputs
        if not (wanted and wanted.json and self.calling and self.calling[1] == formats.HERMES):
            return False
        schema = json.loads(wanted.json)
        simple = {"type", "properties", "required", "additionalProperties", "$defs", *ANNOTATIONS}
        return (
            schema.get("type") == "object"
            and isinstance(schema.get("properties"), dict)
            and bool(schema["properties"])
            and isinstance(schema.get("required", []), list)
            and schema.keys() <= simple
            and schema.get("additionalProperties", False) is False
            and "arguments" not in schema["properties"]
            and "arguments" not in schema.get("required", ())
        )


class Parser:
    def __init__(self, layout: Layout, ids: Iterator[str], params: SamplingParams) -> None:
        self._layout = layout
        self._ids = ids
        self._has_form = params.structured_outputs is not None  # then it is calls or an answer
        self._enforced = layout.is_enforced(params)
        # Whatever the grammar says, a stop string may cut any call, and a budget one in reasoning.
        self._streams_calls = self._enforced and not params.stop
        self._has_whole_drafts = self._enforced and params.thinking_token_budget is None
        self._may_wrap_answer = layout.may_wrap_answer(params)
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._held: list[Part] = []  # of calls that may yet turn out to be misspelt
        self._call_id: str | None = None  # of the newest call. Empty, if that one is not wanted
        self._openers = layout.calling[1].openers if layout.calling else ()
        self.reasoning_spans: list[tuple[int, int]] = []  # in the text, between the markers
        self._reading = self._messages() if layout.has_channels else self._reply()

    def feed(self, text: str, ending: str | None) -> list[Part]:
        self._cursor.text += text
        self._cursor.ending = ending
        next(self._reading, None)
        runs = groupby(self._parts, lambda part: (part.kind, part.call_id))
        parts = [Part(kind, "".join(p.text for p in run), i) for (kind, i), run in runs]
        self._parts.clear()
        return parts

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _reply(self) -> Waiting[None]:
        cursor = self._cursor
        form = self._layout.reasoning
        if form and self._layout.is_reasoning:
            yield from self._reasoning(form)
        elif form and (yield from cursor.skip_padded(form.opener)):
            yield from cursor.skip(form.label)
            yield from self._reasoning(form)
        else:
            cursor.at = 0
        if self._layout.calling:
            yield from self._calls_and_content(self._layout.calling[1])
        yield from cursor.until((), partial(self._add, "content"))

    def _reasoning(self, form: ReasoningFormat) -> Waiting[None]:
        """Models forget to close their reasoning before a call. They also draft calls in it.

        So from a call on, the text is held until the reasoning's end shows which of these it was.
        """
        cursor = self._cursor
        add = partial(self._add, "reasoning")
        start = cursor.at
        yield from cursor.skip_spaces()
        while marker := (yield from cursor.until((form.closer, *self._openers), add, trim=True)):
            if marker.endswith(form.closer) or not (yield from self._is_mention(cursor)):
                break
            add(marker)
        held = cursor.at - len(marker)
        if marker and not marker.endswith(form.closer):
            marker = yield from self._to_closer(form.closer, marker.lstrip())
            end = cursor.at - len(marker)
            is_last = (yield from cursor.sees_end()) and not cursor.cut
            calls = self._last_calls(held, end, is_closed=bool(marker)) if is_last else None
            text = cursor.text[held : end if calls is None else calls]
            add(text.rstrip() if marker or calls is not None else text)
            if calls is not None:
                self.reasoning_spans.append((start, calls))
                cursor.text = cursor.text[:end]
                cursor.at = calls
                return
        self.reasoning_spans.append((start, cursor.at - len(marker.lstrip())))
        yield from cursor.skip_spaces("\n")

    def _is_mention(self, cursor: Cursor) -> Waiting[bool]:
        """Whether the opener that was just read is only talked about."""
        assert self._layout.calling
        if _MENTION.match((yield from cursor.peek(2))):
            return True
        return (yield from cursor.sees(self._layout.calling[1].closer))

    def _to_closer(self, closer: str, opener: str) -> Waiting[str]:
        """Read on from an opener. Only within a whole call is a closer mere text."""
        cursor = self._cursor
        marker = opener
        while marker in self._openers:
            if not (yield from self._is_mention(cursor)):
                yield from self._skip_draft(closer, marker)
            marker = yield from cursor.skip_past(closer, *self._openers)
        return marker

    def _skip_draft(self, closer: str, opener: str) -> Waiting[None]:
        """Pass a call in reasoning, or only its start if the reasoning has ended within it."""
        assert self._layout.calling
        cursor = self._cursor
        start = cursor.at
        reader = CallReader(cursor, *self._layout.calling, _ignore, enforced=self._enforced)
        is_whole = False
        with suppress(MisspeltError):
            yield from reader.after_opener(opener)
            is_whole = True
        cursor.at = max(cursor.at, start)
        if self._has_whole_drafts:
            return
        draft, found, rest = cursor.text[start : cursor.at].partition(closer)
        has_later_call = any(marker in rest for marker in self._openers)  # whose end it has taken
        if found and (has_later_call or not is_whole):
            cursor.at = start + len(draft)

    def _last_calls(self, start: int, end: int, is_closed: bool) -> int | None:
        """Where the run of whole calls starts that is the very end of the reasoning."""
        assert self._layout.calling
        text = self._cursor.text[:end]
        cursor = Cursor.of_excerpt(text) if is_closed else Cursor(text, self._cursor.ending)
        cursor.at = start
        reader = CallReader(cursor, *self._layout.calling, _ignore, enforced=self._enforced)
        run_start = None
        run_end = 0
        while opener := at_once(cursor.skip_past(*self._openers)):
            opener_start = cursor.at - len(opener)
            if at_once(self._is_mention(cursor)):
                continue
            try:
                at_once(reader.after_opener(opener))
            except MisspeltError:
                cursor.at = max(cursor.at, opener_start + len(opener))
                continue
            if run_start is None or cursor.text[run_end:opener_start].strip():
                run_start = opener_start
            run_end = cursor.at
        return None if cursor.text[run_end:].strip() else run_start

    def _calls_and_content(self, form: ToolFormat) -> Waiting[None]:
        cursor = self._cursor
        if self._has_form:
            yield from cursor.skip_spaces("\n")
        if not self._enforced or (not form.opener and (yield from cursor.sees("{"))):
            yield from self._unmarked_calls()
        if not form.opener:
            return
        if self._has_form and not (yield from self._sees_whole_opener()):
            return  # it is the answer, whose strings may spell anything
        if self._may_wrap_answer and (yield from self._skip_opener_of_answer(form)):
            return
        add = partial(self._add, "content")
        prose = Prose(cursor, self._openers, self._enforced)
        while marker := (yield from prose.until_opener(add)):
            start = cursor.at - len(marker)
            resume = cursor.at
            reader = self._reader(self._streams_calls)
            reading = reader.after_opener(marker.lstrip())
            if (yield from self._take(reader, reading, is_marked=True)):
                prose = Prose(cursor, self._openers, self._enforced)
            else:
                cursor.at = self._resume_after_failure(resume)
                add(cursor.text[start : cursor.at])
                prose.forget()

    def _sees_whole_opener(self) -> Waiting[bool]:
        cursor = self._cursor
        yield from cursor.sees(*self._openers)
        return cursor.text.startswith(self._openers, cursor.at)

    def _skip_opener_of_answer(self, form: ToolFormat) -> Waiting[bool]:
        """An answer may have a name too, but only a call has arguments."""
        cursor = self._cursor
        start = cursor.at
        yield from cursor.skip(form.opener + form.padding)
        answer = cursor.at
        if (yield from cursor.skip('{"name": ')):
            with suppress(MisspeltError):
                yield from ValueReader(cursor, discard, enforced=True).value()
        yield from cursor.skip_any("{", ", ")
        is_call = (yield from cursor.sees('"arguments"')) or (yield from cursor.is_cut_here())
        cursor.at = start if is_call else answer
        return not is_call

    def _resume_after_failure(self, resume: int) -> int:
        """A string that was never closed must not swallow the calls that follow its own."""
        assert self._layout.calling
        cursor = self._cursor
        closer = self._layout.calling[1].closer
        found = cursor.text.rfind(closer, resume, cursor.at) if closer else -1
        return max(cursor.at, resume) if found < 0 else found

    def _unmarked_calls(self) -> Waiting[None]:
        start = self._cursor.at
        streams = self._streams_calls and not self._has_form  # or else it may be the answer
        reader = self._reader(streams)
        if not (yield from self._take(reader, reader.without_opener(), is_marked=False)):
            self._cursor.at = start

    def _reader(self, streams: bool) -> CallReader:
        assert self._layout.calling
        report = self._report if streams else self._hold
        return CallReader(self._cursor, *self._layout.calling, report, enforced=self._enforced)

    def _take(self, reader: CallReader, reading: Waiting[None], is_marked: bool) -> Waiting[bool]:
        """Read calls and report them. False if they are misspelt, and so must be given as text."""
        self._held.clear()
        try:
            yield from reading
            yield from reader.check_rest()
        except MisspeltError:
            is_unfinished = yield from self._cursor.is_cut_here()
            has_begun = is_marked or self._held or self._call_id is not None
            if not (is_unfinished and has_begun):
                return False
        for part in self._held:
            self._report(part.kind, part.text)
        yield from self._cursor.skip_spaces()
        return True

    def _hold(self, kind: Literal["call", "arguments"], text: str) -> None:
        self._held.append(Part(kind, text))

    def _report(self, kind: PartKind, text: str) -> None:
        assert self._layout.calling
        if kind == "call":
            is_wanted = self._layout.calling[0].parallel or self._call_id is None
            self._call_id = next(self._ids) if is_wanted else ""
        if text and self._call_id:
            self._parts.append(Part(kind, text, self._call_id))

    def _messages(self) -> Waiting[None]:
        """gpt-oss's. A header has a channel and may have a recipient, in either order."""
        cursor = self._cursor
        if self._layout.is_reasoning or self._layout.is_answering:
            yield from self._message(self._layout.is_reasoning)
        while (yield from cursor.peek()):
            start = cursor.at
            header, marker = yield from cursor.text_until(formats.MESSAGE, "{")
            if marker != formats.MESSAGE:  # the model has left out the end of the header
                if not marker and cursor.cut and _may_be_header(header):
                    return
                words = _HEADER_WORDS.match(header)
                header = words[0] if words and re.search(r"<\||to=", words[0]) else ""
                cursor.at = start + len(header)
            if name := self._recipient(header):
                body = cursor.at
                reader = self._reader(self._streams_calls)
                if (yield from self._take(reader, reader.to_recipient(name), is_marked=True)):
                    yield from cursor.skip(formats.END)
                    continue
                cursor.at = body
            yield from self._message(formats.is_analysis(header))

    def _message(self, is_reasoning: bool) -> Waiting[None]:
        cursor = self._cursor
        start = cursor.at
        if self._has_form and not is_reasoning and not self._needs_call():
            yield from cursor.until((), partial(self._add, "content"))
            return
        add = partial(self._add, "reasoning" if is_reasoning else "content")
        marker = yield from cursor.until((formats.END, formats.START, formats.CHANNEL), add)
        if is_reasoning:
            self.reasoning_spans.append((start, cursor.at - len(marker)))
        if marker != formats.END:  # it belongs to the next header
            cursor.at -= len(marker)

    def _needs_call(self) -> bool:
        return bool(self._layout.calling and self._layout.calling[0].required)

    def _recipient(self, header: str) -> str:
        """The tool that a header names. Models glue the header's next word to the name."""
        if not self._layout.calling or "to=" not in header:
            return ""
        known = self._layout.calling[0].by_name
        written = header.partition("to=")[2].partition("<")[0]
        rest = written.removeprefix("functions.")
        first_word = rest.strip().partition(" ")[0]
        spellings = [rest, rest.removesuffix(" "), rest.removesuffix(" json"), first_word]
        spellings += [first_word.removesuffix(word) for word in ("json", "commentary")]
        unknown = first_word if rest != written else ""
        return next((name for name in spellings if name in known), unknown)


def _may_be_header(text: str) -> bool:
    start = text.lstrip()
    return "<|" in text or "to=".startswith(start[:3])


def _ignore(kind: str, text: str) -> None:
    """For a reading that only has to tell whether a call is whole."""
