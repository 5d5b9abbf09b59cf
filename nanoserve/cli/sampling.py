"""The sampling flags of `generate` and `chat`, and the engine that both start."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import nanoserve
from nanoserve.cli.flags import engine_options, given
from nanoserve.sampling_params import SamplingParams
from nanoserve.support.terminal import flag

if TYPE_CHECKING:
    from nanoserve.engine import Engine

_SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "most tokens to generate"},
    "temperature": {"type": float, "help": "0 is greedy"},
    "top_k": {"type": int, "help": "sample among this many likeliest tokens"},
    "top_p": {"type": float, "help": "sample among the likeliest tokens that fill this mass"},
    "min_p": {"type": float, "help": "drop tokens under this share of the likeliest"},
    "repetition_penalty": {"type": float, "help": "above 1, repeats are less likely"},
    "stop": {"action": "append", "help": "end before this text; may be given several times"},
}
_FORM_FLAGS: dict[str, dict[str, Any]] = {
    "json": {"metavar": "SCHEMA", "help": "JSON that fits this JSON Schema"},
    "json_object": {"action": "store_const", "const": True, "help": "any JSON object"},
    "regex": {"help": "a text that matches this"},
    "choice": {"action": "append", "help": "one of these texts; give it once for each"},
    "grammar": {"help": "a text in this Lark or GBNF grammar"},
}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    sampling = parser.add_argument_group("sampling (defaults are the model's)")
    for name, settings in _SAMPLING_FLAGS.items():
        sampling.add_argument(flag(name), **settings)
    forms = parser.add_argument_group("structured output").add_mutually_exclusive_group()
    for name, settings in _FORM_FLAGS.items():
        forms.add_argument(flag(name), **settings)


def start(args: argparse.Namespace, **defaults: Any) -> tuple["Engine", SamplingParams]:
    """Load the model. The flags override `defaults`, which override the model's own."""
    sampling = defaults | given(args, _SAMPLING_FLAGS)
    sampling["structured_outputs"] = given(args, _FORM_FLAGS) or None
    SamplingParams(**sampling)  # refuse nonsense before the model loads
    engine = nanoserve.Engine(args.model, **engine_options(args))
    return engine, replace(engine.get_default_sampling_params(), **sampling)
