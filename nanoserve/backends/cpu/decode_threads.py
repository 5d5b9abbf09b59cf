"""Finds how many threads a small step should use.

Such a step waits for memory, whose bandwidth a few cores use up. Further threads then only make
every stage wait for more stragglers. No bit depends on the threads, so any step can be a trial.
"""

import math
import statistics

SMALL_STEP = 15  # tokens
FEWEST = 4  # threads that are always worth having, if the machine has them
SHRINK = 0.7  # the ratio between two neighbouring counts
PAIRS = 5  # of timed steps in a trial
REST = 200  # steps between two trials, once the count has stopped changing
GAIN = 0.98  # a count must take less than this share of the time, to replace the current one


class DecodeThreads:
    """Steps of 1 token, of 2 or 3, of 4 to 7 and so on each find their own count."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._searches = [_Search(most) for _ in range(SMALL_STEP.bit_length())]

    def count_for(self, tokens: int) -> int:
        if tokens > SMALL_STEP:
            return self.most
        return self._searches[tokens.bit_length() - 1].count_for(tokens)

    def observe(self, tokens: int, seconds: float) -> None:
        """A step has run on the threads that `count_for` gave it."""
        if tokens <= SMALL_STEP:
            self._searches[tokens.bit_length() - 1].observe(tokens, seconds)


class _Search:
    """Now and then, steps take turns between the current count and one of its neighbours."""

    def __init__(self, most: int) -> None:
        self._counts = [most]
        while math.floor(self._counts[-1] * SHRINK) >= FEWEST:
            self._counts.append(math.floor(self._counts[-1] * SHRINK))
        self._current = 0  # an index into `_counts`
        self._direction = 1  # towards the neighbour that is on trial
        self._rest = 0 if len(self._counts) > 1 else math.inf
        self._first_of_pair: tuple[int, float] | None = None  # the tokens and seconds of a step
        self._ratios: list[float] = []

    def count_for(self, tokens: int) -> int:
        is_on_trial = self._first_of_pair is not None and self._first_of_pair[0] == tokens
        return self._counts[self._current + self._direction if is_on_trial else self._current]

    def observe(self, tokens: int, seconds: float) -> None:
        if self._rest > 0:
            self._rest -= 1
        elif self._first_of_pair is None or self._first_of_pair[0] != tokens:
            self._first_of_pair = (tokens, seconds)
        else:
            self._ratios.append(seconds / self._first_of_pair[1])
            self._first_of_pair = None
            if len(self._ratios) == PAIRS:
                self._end_trial()

    def _end_trial(self) -> None:
        if statistics.median(self._ratios) < GAIN:
            self._current += self._direction
        else:
            self._direction = -self._direction
            self._rest = REST
        if not 0 <= self._current + self._direction < len(self._counts):
            self._direction = -self._direction
            self._rest = REST
        self._ratios = []
