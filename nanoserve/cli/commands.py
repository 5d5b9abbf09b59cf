"""The command line's parser, and the `generate` and `chat` subcommands."""

import argparse
import json
import os
import sys
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import nanoserve
from nanoserve.cli.batch import add_batch_command
from nanoserve.cli.flags import (
    DEFAULT_MODEL,
    add_engine_flags,
    engine_options,
    given,
)
from nanoserve.cli.server import add_server_commands
from nanoserve.cli.trace import add_trace_commands
from nanoserve.support.terminal import flag, harmless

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


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    model_help = f"a hub id, folder or GGUF file (default: {DEFAULT_MODEL})"
    shared.add_argument("-m", "--model", default=DEFAULT_MODEL, help=model_help)
    sampling = shared.add_argument_group("sampling (defaults are the model's)")
    for name, settings in _SAMPLING_FLAGS.items():
        sampling.add_argument(flag(name), **settings)
    forms = shared.add_argument_group("structured output").add_mutually_exclusive_group()
    for name, settings in _FORM_FLAGS.items():
        forms.add_argument(flag(name), **settings)
    add_engine_flags(shared)

    parser = argparse.ArgumentParser(prog="nanoserve", description="Run a language model.")
    parser.add_argument("--version", action="version", version=nanoserve.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate = commands.add_parser(
        "generate", parents=[shared], allow_abbrev=False, help="continue a text"
    )
    generate.add_argument("prompt", nargs="?", help="read from standard input if left out")
    generate.set_defaults(run=_generate)
    chat = commands.add_parser(
        "chat", parents=[shared], allow_abbrev=False, help="talk to a model, a line at a time"
    )
    chat.add_argument("--system", help="a system message")
    chat.set_defaults(run=_chat)
    add_trace_commands(commands)
    add_server_commands(commands)
    add_batch_command(commands)
    return parser


def _start(args: argparse.Namespace, **defaults: Any) -> tuple["Engine", nanoserve.SamplingParams]:
    sampling = defaults | given(args, _SAMPLING_FLAGS)
    sampling["structured_outputs"] = given(args, _FORM_FLAGS) or None
    nanoserve.SamplingParams(**sampling)  # refuse nonsense before the model loads
    engine = nanoserve.Engine(args.model, **engine_options(args))
    return engine, replace(engine.get_default_sampling_params(), **sampling)


def _show(stream: Generator[str, None, None]) -> str:
    pieces = []
    try:
        with closing(stream):
            for piece in stream:
                pieces.append(piece)
                print(harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print(flush=True)
    return "".join(pieces)


def _complain(error: Exception) -> None:
    print(f"nanoserve: error: {harmless(str(error))}", file=sys.stderr)


def _read_piped() -> str:
    """Read standard input, in UTF-8 or an encoding that Windows tools write, with any line ends."""
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text: {error}") from None


def _generate(args: argparse.Namespace) -> int:
    prompt = args.prompt
    if prompt is None and sys.stdin.isatty():
        raise ValueError("give a prompt, as an argument or on standard input")
    if prompt is None:
        prompt = _read_piped().removesuffix("\n")
    engine, params = _start(args)
    _show(engine.stream(prompt, params))
    return 0


def _chat(args: argparse.Namespace) -> int:
    engine, params = _start(args, max_tokens=None)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() line editing)
        print("Ctrl-C stops an answer, /clear forgets the talk, Ctrl-D quits.", file=sys.stderr)
    history = opening
    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return 0
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _show(engine.stream(asked, params))
                history = [*asked, {"role": "assistant", "content": answer}]
            except (KeyboardInterrupt, ValueError) as error:
                if not interactive:
                    raise
                if isinstance(error, ValueError):
                    _complain(error)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")  # pipes on Windows default to a code page
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        _complain(error)
        return 1
