"""Reads a chat's entries from a terminal, with line editing, history and pasting."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from nanoserve.cli.chat_entries import has_open_block, is_command


def typed_entries() -> Iterator[str]:
    keys = KeyBindings()
    keys.add("enter")(_send_or_continue)
    keys.add("escape", "enter")(_continue)
    # If the answers are redirected, the editor draws on standard error.
    with create_app_session(output=create_output(always_prefer_tty=True)):
        editor = PromptSession[str](
            ">>> ", multiline=True, prompt_continuation="... ", key_bindings=keys
        )
        while True:
            try:
                yield editor.prompt()
            except KeyboardInterrupt:
                if not editor.default_buffer.text:
                    print("To quit, press Ctrl-D or type /bye.", file=sys.stderr)
            except EOFError:
                return


def _send_or_continue(event: KeyPressEvent) -> None:
    entry = event.current_buffer.text
    # A terminal marks a paste only while the editor runs, and some never do. An unmarked paste
    # shows itself by the keys that already wait behind this one.
    processor = event.app.key_processor
    processor.feed_multiple(event.app.input.read_keys())  # a long paste is read in several pieces
    is_pasting = any(press.key != Keys.CPRResponse for press in processor.input_queue)
    if has_open_block(entry) or (is_pasting and not is_command(entry)):
        _continue(event)
    else:
        event.current_buffer.validate_and_handle()


def _continue(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")
