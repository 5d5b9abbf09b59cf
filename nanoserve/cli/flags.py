"""Flags that several subcommands take: the engine's options, chat templates and logging."""

import argparse
import json
import os
import re
from collections.abc import Iterable
from dataclasses import fields
from fractions import Fraction
from pathlib import Path
from typing import Any

from nanoserve.config import EngineConfig
from nanoserve.support import checks, vllm_keywords
from nanoserve.support.log import LEVELS
from nanoserve.support.terminal import flag

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_HELP = f"a hub id, folder or GGUF file (default: {DEFAULT_MODEL})"

_OWN_OPTIONS = [option.name for option in fields(EngineConfig)]
# `serve` has a flag of its own for each of the last two.
_NOT_FOREIGN = (*_OWN_OPTIONS, "enable_auto_tool_choice", "served_model_name")
_FOREIGN_OPTIONS = [name for name in vllm_keywords.ENGINE_KEYWORDS if name not in _NOT_FOREIGN]
_SHORT_FLAGS = {
    "quantization": ["-q"],
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
}
# As in vLLM, a small letter is a power of 1,000, and a capital letter is a power of 1,024.
_MULTIPLES = {
    **{"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12},
    **{"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40},
}
# The engine itself gives these to a chat template.
_RESERVED_VARIABLES = {
    *("messages", "conversation", "self", "tokenize", "chat_template"),
    *("add_generation_prompt", "continue_final_message"),
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "engine", "Sizes may have a suffix: 32k is 32,000, 32K is 32,768, and 2G is 2 GiB."
    )
    readers = {
        "kv_cache_memory_bytes": _size,
        "max_num_batched_tokens": _size,
        "max_model_len": _size_or_auto,
    }
    for option in fields(EngineConfig):
        settings = dict(option.metadata)
        if settings["type"] is bool:
            settings = {"action": argparse.BooleanOptionalAction, "help": settings["help"]}
        elif option.name in readers:
            settings["type"] = readers[option.name]
        group.add_argument(flag(option.name), *_SHORT_FLAGS.get(option.name, []), **settings)
    # Flags from vLLM's command lines. Each is translated, ignored or refused as its keyword is.
    for name in _FOREIGN_OPTIONS:
        if name in vllm_keywords.SWITCHES:
            settings = {"action": argparse.BooleanOptionalAction}
        else:
            settings = {"type": _json_or_text}
        spellings = [flag(name), *_SHORT_FLAGS.get(name, [])]
        group.add_argument(*spellings, help=argparse.SUPPRESS, **settings)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return vllm_keywords.translate(given(args, [*_OWN_OPTIONS, *_FOREIGN_OPTIONS]))


def add_template_flags(parser: argparse.ArgumentParser) -> None:
    """They give `args.chat_template`, which may be None, and a dict of the template's variables."""
    parser.add_argument(
        "--chat-template",
        type=_template,
        metavar="TEMPLATE",
        help="a file, Jinja source, or the name of one of the model's templates",
    )
    parser.add_argument(
        "--default-chat-template-kwargs",
        type=_template_variables,
        default={},
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )


def add_log_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log-level", type=str.lower, choices=LEVELS, help="the least to log (default: info)"
    )


def _size(text: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text.strip()):
        return int(Fraction(match[1]) * _MULTIPLES[match[2]])
    try:
        return int(text)
    except ValueError:
        forms = "a whole number, or like 32k (32,000), 32K (32,768) or 2G (2 GiB)"
        raise argparse.ArgumentTypeError(f"{text!r} is not {forms}") from None


def _size_or_auto(text: str) -> int:
    return vllm_keywords.AUTOMATIC if text.lower() == "auto" else _size(text)


def _json_or_text(text: str) -> Any:
    """vLLM's flags take numbers and dicts as JSON, and words as they are."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template(text: str) -> str:
    if os.path.exists(path := os.path.expanduser(text)):
        return _read_template(Path(path))
    if _is_jinja(text) or text.isidentifier():  # only the loaded model knows its templates' names
        return text
    raise argparse.ArgumentTypeError(f"{checks.brief(text)} is neither a file nor Jinja source")


def _read_template(path: Path) -> str:
    try:
        data = path.read_bytes()
        source = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None
    # Models publish templates in JSON files too. Such a file would render, but as nonsense.
    if isinstance(content := _json_or_text(source), dict):
        source = content.get("chat_template", "")
    if not isinstance(source, str) or not _is_jinja(source):
        raise argparse.ArgumentTypeError(f"{path} does not hold one Jinja template")
    return source


def _template_variables(text: str) -> dict[str, Any]:
    if not isinstance(variables := _json_or_text(text), dict):
        example = '{"enable_thinking": false}'
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as {example}")
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise argparse.ArgumentTypeError(f"{min(reserved)} is set by the engine; leave it out")
    return variables
