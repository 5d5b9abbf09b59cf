"""An argument parser that takes underscores in flags, as vLLM's does, and explains unknown ones."""

import argparse
import difflib
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from nanoserve.support.terminal import harmless

# Flags of llama.cpp and others, whose spelling is too far from ours to suggest the right one.
_HINTS = {
    "--ctx-size": "--max-model-len",
    "--n-predict": "--max-tokens",
    "--repeat-penalty": "--repetition-penalty",
    "--system-prompt": "--system",
    "--threads": "--num-threads",
}


class Parser(argparse.ArgumentParser):
    def parse_known_args(
        self, args: Iterable[str] | None = None, namespace: Any = None
    ) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)  # no flag comes after it
        words[:end] = map(self._with_hyphens, words[:end])
        parsed, left_over = super().parse_known_args(words, namespace)
        for word in left_over:
            if word.startswith("--") and word in words[:end]:
                self.error(self._explain_unknown(word.partition("=")[0]))
        return parsed, left_over

    def error(self, message: str) -> NoReturn:
        """Leave out the usage text, which is so long that it would bury the message."""
        self.exit(2, f"{self.prog}: error: {harmless(message)}\nSee `{self.prog} --help`.\n")

    def _with_hyphens(self, word: str) -> str:
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        if name.startswith("--") and name in self._option_string_actions:
            return name + equals + value
        return word

    def _explain_unknown(self, name: str) -> str:
        flags = self._option_string_actions
        spelt = name.replace("_", "-")
        if _HINTS.get(spelt) in flags:
            nearest = [_HINTS[spelt]]
        else:
            # Flags share many words, so a loose match would suggest one with another meaning.
            nearest = difflib.get_close_matches(spelt, flags, cutoff=0.87)
            nearest = nearest or [flag for flag in flags if flag.startswith(spelt)]
        hint = f"; did you mean {' or '.join(nearest)}?" if nearest else ""
        return f"unknown flag {name}{hint}"
