"""What the user enters in a chat: a command or a message, of one line or of several."""

import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

QUOTES = '"""'
SET_SYSTEM = "/set system"


def is_command(entry: str) -> bool:
    """A path, a comment like `/* this */` and a pasted text are messages, despite their slash."""
    words = entry.split()
    if words[:2] == SET_SYSTEM.split():
        return True
    if not words or "\n" in entry.strip():
        return False
    return bool(re.fullmatch(r"/(\?|[A-Za-z][\w-]*)?", words[0]))


def names_a_path(command: str) -> bool:
    """Only the file system can tell `/tmp is full` from a mistyped command."""
    name = command.split()[0]
    return name != "/" and os.path.exists(name)


def has_open_block(entry: str) -> bool:
    text = entry.strip().removeprefix(SET_SYSTEM).lstrip()
    return text.startswith(QUOTES) and text.count(QUOTES) % 2 == 1


def message_in(entry: str) -> str:
    """The entry without the quotes of a block. Several lines keep their indentation."""
    text = entry.strip()
    first_line, newline, _ = text.partition("\n")
    starts_with_docstring = bool(newline) and first_line.count(QUOTES) == 2
    if text.startswith(QUOTES) and text.endswith(QUOTES) and not starts_with_docstring:
        return text[len(QUOTES) : -len(QUOTES)].lstrip("\n").rstrip()
    return entry.lstrip("\n").rstrip() if newline else text


def piped_entries() -> Iterator[str]:
    """Each line or block of standard input, as soon as it arrives."""
    stdin: Any = sys.stdin
    encoding = json.detect_encoding(stdin.buffer.peek(4))  # Windows tools may write UTF-16
    stdin.reconfigure(encoding=encoding, errors="strict", newline=None)
    entry = ""
    try:
        for line in stdin:
            entry += line
            if not has_open_block(entry):
                yield entry
                entry = ""
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text: {error}") from None
    if entry:
        raise ValueError(f"standard input ends inside a block; close it with {QUOTES}")
