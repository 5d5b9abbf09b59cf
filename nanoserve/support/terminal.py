"""Text for a terminal."""

import re
import sys
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def harmless(text: str) -> str:
    """The text with its control characters escaped, so that it cannot control the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def show(text: str, stream: TextIO) -> None:
    """Write a model's text at once: escaped for a terminal, and unchanged for a file or a pipe."""
    print(harmless(text) if stream.isatty() else text, end="", file=stream, flush=True)


def complain(error: Exception) -> None:
    print(f"nanoserve: error: {harmless(str(error))}", file=sys.stderr)
