"""The `nanoserve debug` and `nanoserve trace` subcommands. Only `trace` has `--output`."""

import argparse
from pathlib import Path
from typing import Any

from nanoserve.cli.flags import add_engine_flags, engine_options
from nanoserve.support.terminal import harmless
from nanoserve.trace.scenarios import DEFAULT_SCENARIO, SCENARIOS, Experiment
from nanoserve.trace.stepper import Stepper


def add_trace_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    debug = commands.add_parser("debug", allow_abbrev=False, help="step through the engine's work")
    debug.set_defaults(run=_debug)
    trace = commands.add_parser("trace", allow_abbrev=False, help="record its steps as a web page")
    trace.add_argument("-o", "--output", required=True, metavar="FILE", help="the page to write")
    trace.set_defaults(run=_trace)
    for parser in (debug, trace):
        parser.add_argument(
            "scenario",
            nargs="?",
            metavar="SCENARIO",
            help=f"{', '.join(SCENARIOS)} (default: {DEFAULT_SCENARIO}, or none with --prompt)",
        )
        parser.add_argument(
            "-m", "--model", help="a hub id, folder or GGUF file (default: a tiny stand-in)"
        )
        parser.add_argument(
            "--prompt", action="append", help="replaces the scenario's; may be given several times"
        )
        parser.add_argument("--max-tokens", type=int, help="most tokens to generate for a prompt")
        add_engine_flags(parser)


def _experiment(args: argparse.Namespace) -> Experiment:
    return Experiment(args.scenario, args.model, args.prompt, args.max_tokens, engine_options(args))


def _debug(args: argparse.Namespace) -> int:
    experiment = _experiment(args)
    with experiment.engine:
        return Stepper(experiment).run()


def _trace(args: argparse.Namespace) -> int:
    path = Path(args.output).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():  # say so before a long run, not after it
        raise ValueError(f"--output must name a file in a folder that exists, not {args.output!r}")
    _experiment(args).record().save(path)
    print(f"Wrote {harmless(args.output)}. Open it in a browser: {path.as_uri()}")
    return 0
