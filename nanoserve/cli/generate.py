"""The `nanoserve generate` subcommand."""

import argparse
import json
import sys
from contextlib import closing
from typing import Any

from nanoserve.cli.flags import DEFAULT_MODEL, MODEL_HELP, add_engine_flags
from nanoserve.cli.sampling import add_sampling_flags, start
from nanoserve.support.terminal import show


def add_generate_command(commands: "argparse._SubParsersAction[Any]") -> None:
    generate = commands.add_parser("generate", allow_abbrev=False, help="continue a text")
    generate.add_argument("prompt", nargs="?", help="read from standard input if left out")
    generate.add_argument("-m", "--model", default=DEFAULT_MODEL, help=MODEL_HELP)
    add_sampling_flags(generate)
    add_engine_flags(generate)
    generate.set_defaults(run=_generate)


def _generate(args: argparse.Namespace) -> int:
    prompt = args.prompt
    if prompt is None and sys.stdin.isatty():
        raise ValueError("give a prompt, as an argument or on standard input")
    if prompt is None:
        prompt = _read_piped().removesuffix("\n")
    engine, params = start(args)
    engine.session.inputs.prompts.require_generation()
    with closing(engine.stream(prompt, params)) as stream:
        try:
            for piece in stream:
                show(piece, sys.stdout)
        finally:
            print(flush=True)
    return 0


def _read_piped() -> str:
    """Read standard input, in UTF-8 or an encoding that Windows tools write, with any line ends."""
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text: {error}") from None
