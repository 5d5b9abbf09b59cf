"""The `nanoserve batch` subcommand. It imports the code that does the work lazily."""

import argparse
from pathlib import Path
from typing import Any

from nanoserve.cli.adapters import add_adapter_flag, options_with_adapters
from nanoserve.cli.flags import DEFAULT_MODEL, MODEL_HELP, add_engine_flags, add_template_flags


def add_batch_command(commands: "argparse._SubParsersAction[Any]") -> None:
    batch = commands.add_parser("batch", allow_abbrev=False, help="answer a file of requests")
    batch.add_argument("input", type=Path, help="JSON lines, each a request")
    batch.add_argument("-o", "--output", type=Path, required=True, help="resumed if it exists")
    batch.add_argument(
        "--restart", action="store_true", help="start afresh; an old output is renamed, not resumed"
    )
    batch.add_argument("-m", "--model", default=DEFAULT_MODEL, help=MODEL_HELP)
    add_adapter_flag(batch)
    add_template_flags(batch)
    add_engine_flags(batch)
    batch.set_defaults(run=_batch)


def _batch(args: argparse.Namespace) -> int:
    from nanoserve.server.batch import run_batch
    from nanoserve.server.template_defaults import TemplateDefaults

    run_batch(
        args.input,
        args.output,
        args.model,
        options_with_adapters(args),
        args.lora_modules,
        restart=args.restart,
        template=TemplateDefaults(args.chat_template, args.default_chat_template_kwargs),
    )
    return 0
