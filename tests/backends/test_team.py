"""How a stage's work is cut into jobs, for more threads than a test machine has."""

from itertools import pairwise

import pytest

from nanoserve.backends.cpu import team


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 17, 64])
def test_tapering_jobs_cover_the_work_once_and_end_in_small_ones(threads):
    for total in [*range(1, 70), 255, 256, 1000, 4748]:
        jobs = team.tapering_jobs.py_func(total, threads)
        starts = [team.tapering_start.py_func(i, jobs, threads, total) for i in range(jobs + 1)]
        sizes = [end - start for start, end in pairwise(starts)]
        assert starts[0] == 0 and sum(sizes) == total and min(sizes) >= 0
        assert jobs <= threads * total.bit_length()
        assert threads == 1 or max(sizes[-threads:]) <= 2
