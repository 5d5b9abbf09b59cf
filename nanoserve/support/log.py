"""The `nanoserve` logger. It prints to stderr until the application sets up logging of its own."""

import logging
import sys

from tqdm import tqdm

from nanoserve.support.terminal import harmless

LEVELS = ("debug", "info", "warning", "error", "critical")


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            # A message may quote a checkpoint or a request. tqdm puts it above any progress bar.
            tqdm.write(f"nanoserve: {harmless(self.format(record))}", file=sys.stderr)


logger = logging.getLogger("nanoserve")
BACKGROUND_THREAD = "nanoserve-background"  # the name of a thread that nobody waits for
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
