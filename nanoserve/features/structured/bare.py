"""Writes Gemma 4's notation for arguments, such as `{city:<|"|>Oslo<|"|>,n:2}`.

Keys are bare, and a string stands between two `QUOTE` tokens with nothing escaped. `values.py`
reads it.
"""

import json
from typing import Any

QUOTE = '<|"|>'


def write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write, value)) + "]"
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    return json.dumps(value)
