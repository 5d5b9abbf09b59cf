"""The engine's options as flags, which every subcommand takes."""

import argparse
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from nanoserve.config import EngineConfig
from nanoserve.support.terminal import flag

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    for option in fields(EngineConfig):
        settings = dict(option.metadata)
        if settings["type"] is bool:
            settings = {"action": argparse.BooleanOptionalAction, "help": settings["help"]}
        group.add_argument(flag(option.name), **settings)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, (option.name for option in fields(EngineConfig)))
