"""The `--lora-modules` flag of `serve` and `batch`."""

import argparse
import json
from typing import Any

from nanoserve.cli.flags import engine_options
from nanoserve.prompts import LoRARequest

_JSON_KEYS = {"name", "path", "base_model_name"}  # in vLLM, the last is only a label


def add_adapter_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lora-modules",
        type=_module,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=PATH",
        help="LoRA adapters, each a folder or hub id, that a request chooses by its model",
    )


def options_with_adapters(args: argparse.Namespace) -> dict[str, Any]:
    """The engine's options, with `enable_lora` if there are adapters."""
    options = engine_options(args)
    if args.lora_modules and not options.setdefault("enable_lora", True):
        raise ValueError("--lora-modules and --no-enable-lora contradict each other")
    return options


def _module(text: str) -> LoRARequest:
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        try:
            stated = json.loads(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid JSON: {error}") from None
        if unknown := stated.keys() - _JSON_KEYS:
            raise argparse.ArgumentTypeError(f"{text!r} has the unknown key {min(unknown)!r}")
        name = stated.get("name")
        path = stated.get("path")
    if not all(isinstance(part, str) and part for part in (name, path)):
        forms = 'NAME=PATH or {"name": NAME, "path": PATH}'
        raise argparse.ArgumentTypeError(f"{text!r} is not like {forms}")
    return LoRARequest(name, 0, path)
