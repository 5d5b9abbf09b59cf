"""The progress bar of `generate` and `chat`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from nanoserve.outputs import Stats
from nanoserve.processing.request_group import RequestGroup


@contextmanager
def progress(
    jobs: Sequence[RequestGroup], stats: Stats, *, shown: bool
) -> Iterator[Callable[[Sequence[RequestGroup]], None]]:
    """Yields a function to call after each step, with the jobs that took part in it."""
    if not shown or not jobs:
        yield lambda _: None
        return
    left, start = set(jobs), time.perf_counter()
    read, written = stats.prompt_tokens, stats.generated_tokens

    def update(active: Sequence[RequestGroup]) -> None:
        done = {job for job in active if job in left and job.finished}
        left.difference_update(done)
        seconds = time.perf_counter() - start
        rates = (stats.prompt_tokens - read) / seconds, (stats.generated_tokens - written) / seconds
        bar.set_postfix_str("in {:.0f} tok/s, out {:.1f} tok/s".format(*rates), refresh=False)
        bar.update(len(done))

    with tqdm(total=len(jobs), desc="Generating", unit="prompt", miniters=0, smoothing=0) as bar:
        yield update
