"""A model without torch whose output is a hash of what it reads from the cache.

Layer 0 stores each token; layer 1 stores a hash of all that layer 0 read. So a wrong, stale or
unwritten block gives a wrong token, even one that holds the same tokens under another prefix.
"""

from nanoserve.outputs import Logprob
from nanoserve.step import ChunkResult

VOCABULARY = 3  # small, so that equal blocks are common


def _token(read):
    return hash(tuple(read)) % 1009 % VOCABULARY


def oldest(window, position):
    """The first slot that the token at this position sees."""
    return max(0, position - window + 1) if window else 0


class FakeModel:
    def __init__(self, layout):
        self.block_size, self.windows = layout.block_size, (layout.windows * 2)[:2]
        self.memory = {}
        self.sampled = {}  # by the last step alone, as on a device

    def predict(self, tokens):
        """The token that follows, computed with no cache."""
        entries, (first, second) = list(enumerate(tokens)), self.windows
        layer_1 = [hash(tuple(entries[oldest(first, i) : i + 1])) for i in range(len(tokens))]
        return _token(layer_1[oldest(second, len(tokens) - 1) :])

    def _address(self, chunk, layer, slot):
        groups = len(chunk.tables)
        block = chunk.tables[layer % groups][slot // self.block_size]
        return block, layer // groups, slot % self.block_size

    def _read(self, chunk, layer, end):
        return tuple(
            self.memory.get(self._address(chunk, layer, slot), -1)
            for slot in range(oldest(self.windows[layer], end - 1), end)
        )

    def _store(self, plan, layer, value):
        for chunk in plan.chunks:
            for i in range(chunk.size):
                self.memory[self._address(chunk, layer, chunk.start + i)] = value(chunk, i)

    def _store_tokens(self, plan):
        def entry(chunk, i):
            known = i < len(chunk.token_ids)
            return chunk.start + i, chunk.token_ids[i] if known else self.sampled[chunk.request_id]

        self._store(plan, 0, entry)

    def crash(self, plan):
        """A step that dies after its first layer."""
        self._store_tokens(plan)
        self._store(plan, 1, lambda chunk, i: -2)

    def run(self, plan):
        self._store_tokens(plan)
        self._store(plan, 1, lambda chunk, i: hash(self._read(chunk, 0, chunk.start + i + 1)))
        results = tuple(map(self._result, plan.chunks))
        pairs = zip(plan.chunks, results, strict=True)
        self.sampled = {chunk.request_id: out.token_ids[0] for chunk, out in pairs if chunk.samples}
        return results

    def _result(self, chunk):
        def after(position):
            return _token(self._read(chunk, 1, position + 1))

        scoring, end = chunk.scoring, chunk.start + chunk.size
        scored = range(scoring.start, scoring.start + len(scoring.targets)) if scoring else ()
        assert all(chunk.start <= position < chunk.start + chunk.size for position in scored)
        tokens = tuple(map(after, range(end - len(chunk.samples), end)))
        asked = chunk.samples and chunk.samples[0].params.logprobs is not None
        return ChunkResult(
            token_ids=tokens,
            logprobs=tuple({token: Logprob(-token, 1)} for token in tokens if asked),
            prompt_logprobs=tuple({after(position): Logprob(0, 1)} for position in scored),
        )
