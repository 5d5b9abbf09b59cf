"""The progress bar of `generate` and `chat`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from nanoserve.outputs import Stats
from nanoserve.session.request_group import RequestGroup


@contextmanager
def progress_bar(
    groups: Sequence[RequestGroup], stats: Stats, shown: bool
) -> Iterator[Callable[[Sequence[RequestGroup]], None]]:
    """Yields a function to call after each step, with the groups that took part in it."""
    if not shown or not groups:
        yield lambda _: None
        return
    left = set(groups)
    start = time.perf_counter()
    read_before = stats.prompt_tokens
    written_before = stats.generated_tokens

    def update(active: Sequence[RequestGroup]) -> None:
        done = {group for group in active if group in left and group.finished}
        left.difference_update(done)
        seconds = time.perf_counter() - start
        reading = (stats.prompt_tokens - read_before) / seconds
        writing = (stats.generated_tokens - written_before) / seconds
        bar.set_postfix_str(f"in {reading:.0f} tok/s, out {writing:.1f} tok/s", refresh=False)
        bar.update(len(done))

    with tqdm(total=len(groups), desc="Generating", unit="prompt", miniters=0, smoothing=0) as bar:
        yield update
