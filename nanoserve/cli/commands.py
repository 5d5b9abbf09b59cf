"""The command line's entry point: it gathers the subcommands, runs one, and reports its errors."""

import os
import sys
from collections.abc import Sequence

import nanoserve
from nanoserve.cli.batch import add_batch_command
from nanoserve.cli.chat import add_chat_command
from nanoserve.cli.flags import add_log_flag
from nanoserve.cli.generate import add_generate_command
from nanoserve.cli.parser import Parser
from nanoserve.cli.server import add_server_commands
from nanoserve.cli.trace import add_trace_commands
from nanoserve.support.log import logger
from nanoserve.support.terminal import complain


def _parser() -> Parser:
    parser = Parser(prog="nanoserve", description="Run a language model.")
    parser.add_argument("--version", action="version", version=nanoserve.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_generate_command(commands)
    add_chat_command(commands)
    add_trace_commands(commands)
    add_server_commands(commands)
    add_batch_command(commands)
    for command in commands.choices.values():
        add_log_flag(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.log_level:
        logger.setLevel(args.log_level.upper())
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
        complain(error)
        return 1
