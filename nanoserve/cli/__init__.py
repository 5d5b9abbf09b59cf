"""The `nanoserve` command."""

from nanoserve.cli.commands import main

__all__ = ["main"]
