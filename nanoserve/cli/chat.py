"""The flags of `nanoserve chat`, its loop, and its slash commands. Most names are Ollama's."""

import argparse
import sys
from typing import Any

from nanoserve.cli import chat_entries as entries
from nanoserve.cli.chat_talk import EFFORTS, Talk
from nanoserve.cli.flags import DEFAULT_MODEL, MODEL_HELP, add_engine_flags, add_template_flags
from nanoserve.cli.sampling import add_sampling_flags, start
from nanoserve.support.terminal import complain

HELP = '''\
/clear               forget the talk, and keep the system message
/forget              forget the oldest turn, to make room
/regen               answer the last message again
/set system TEXT     replace the system message
/set think [LEVEL]   let the model reason; some models take low, medium or high
/set nothink         let it answer without reasoning
/set hidethinking    hide the reasoning; /set showthinking shows it
/help, /?            show this list
/bye, /exit          quit, as Ctrl-D does

For several lines, paste them, put them between """ and """, or press Alt-Enter.
Ctrl-C stops an answer. The up arrow brings back earlier messages.'''


def add_chat_command(commands: "argparse._SubParsersAction[Any]") -> None:
    chat = commands.add_parser("chat", allow_abbrev=False, help="talk to a model")
    model = chat.add_mutually_exclusive_group()
    model.add_argument("-m", "--model", default=DEFAULT_MODEL, help="the same as MODEL")
    model.add_argument(
        "model", nargs="?", default=argparse.SUPPRESS, metavar="MODEL", help=MODEL_HELP
    )
    chat.add_argument("--system", help="a system message")
    add_template_flags(chat)
    _add_reasoning_flags(chat)
    add_sampling_flags(chat)
    add_engine_flags(chat)
    chat.set_defaults(run=_chat)


def _add_reasoning_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reasoning (the default is the chat template's)")
    # Each value is part of a flag's name, since `--think MODEL` must not take the model as one.
    choices: list[tuple[list[str], bool | str, str]] = [
        (["--think", "--think=true"], True, "let the model reason before it answers"),
        (["--no-think", "--think=false"], False, "let it answer without reasoning"),
        *(([f"--think={effort}"], effort, "for a model that has levels") for effort in EFFORTS),
    ]
    for names, value, meaning in choices:
        group.add_argument(*names, dest="think", action="store_const", const=value, help=meaning)
    group.add_argument(
        "--hide-thinking", "--hidethinking", action="store_true", help="show only the answer"
    )


def _chat(args: argparse.Namespace) -> int:
    engine, params = start(args, max_tokens=None)
    engine.session.inputs.prompts.require_generation()  # before anybody types a message
    talk = Talk(
        engine,
        params,
        system=args.system,
        template=args.chat_template,
        variables=args.default_chat_template_kwargs,
        hide_reasoning=args.hide_thinking,
    )
    if args.think is not None:
        talk.set_thinking(args.think)
    if sys.stdin.isatty():
        _talk_on_terminal(talk)
    else:  # nobody is there to mend a mistake, so the first one ends the program
        for entry in entries.piped_entries():
            if not _handle(talk, entry):
                break
    return 0


def _talk_on_terminal(talk: Talk) -> None:
    from nanoserve.cli.chat_editor import typed_entries  # its library is slow to import

    _say("Type /? for help. Ctrl-C stops an answer, and Ctrl-D quits.")
    for entry in typed_entries():
        try:
            if not _handle(talk, entry):
                return
        except KeyboardInterrupt:
            continue
        except ValueError as error:
            complain(error)


def _handle(talk: Talk, entry: str) -> bool:
    """Carry out a command, or send a message. Returns whether the talk goes on."""
    match entry.split() if entries.is_command(entry) else None:
        case ["/bye" | "/exit" | "/quit"]:
            return False
        case ["/help" | "/?", *_] | ["/set"] | ["/"]:
            _say(HELP)
        case ["/clear"]:
            talk.clear()
            _say("The talk is forgotten.")
        case ["/forget"]:
            _say(f"The oldest turn is forgotten, which leaves {talk.forget_oldest()}.")
        case ["/regen"]:
            talk.ask_again()
        case ["/set", "system", _, *_]:
            talk.set_system(entries.message_in(entry.split(maxsplit=2)[2]))
            _say("The system message is set.")
        case ["/set", "think" | "nothink" as mode]:
            talk.set_thinking(mode == "think")
            _say("Reasoning is on." if mode == "think" else "Reasoning is off.")
        case ["/set", "think", effort] if effort in EFFORTS:
            talk.set_thinking(effort)
            _say(f"Reasoning is {effort}.")
        case ["/set", "hidethinking" | "showthinking" as mode]:
            talk.set_hidden(mode == "hidethinking")
            _say("Reasoning is hidden." if mode == "hidethinking" else "Reasoning is shown.")
        case [_, *_] if not entries.names_a_path(entry):
            raise ValueError(
                f"unknown command {entry.strip()!r}. /? lists the commands. "
                f"To send it as a message, put it between {entries.QUOTES} and {entries.QUOTES}"
            )
        case _:
            if message := entries.message_in(entry):
                talk.ask(message)
    return True


def _say(text: str) -> None:
    """Standard output has nothing but the answers."""
    print(text, file=sys.stderr)
