"""Text for a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def harmless(text: str) -> str:
    """The text with its control characters escaped, so that it cannot control the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
