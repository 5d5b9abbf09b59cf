"""A model and a worker without torch. The model's output is a hash of what it reads from the cache.

Layer 0 stores each token; layer 1 stores a hash of all that layer 0 read. So a wrong, stale or
unwritten block gives a wrong token, even one that holds the same tokens under another prefix.
A recurrent layer stores a state instead: a hash of its input and of the state before.
"""

from collections import defaultdict
from typing import NamedTuple

from nanoserve.outputs import Logprob
from nanoserve.step import ChunkResult

VOCABULARY = 3  # small, so that equal blocks are common
STATE_WINDOW = 2  # a token reads the state that the one before it left
HALF_WRITTEN = -2


class State(NamedTuple):
    position: int
    value: int


def oldest(window, position):
    """The first slot that the token at this position sees."""
    return max(0, position - window + 1) if window else 0


def input_tokens(chunk, in_flight):
    """The last token may come from the step in flight, whose tokens are listed by request."""
    if len(chunk.token_ids) < chunk.size:
        return (*chunk.token_ids, in_flight[chunk.request_id])
    return chunk.token_ids


def _token(read):
    return hash(tuple(read)) % 1009 % VOCABULARY


def _positions(chunk):
    return range(chunk.start, chunk.start + chunk.size)


class FakeModel:
    def __init__(self, layout):
        self.layout = layout
        self.windows = (layout.windows * 2)[:2]  # of the two layers
        self.memory = defaultdict(dict)  # by block, and then by layer in the block and offset
        self.unfinished_states_read = []
        self.most_drafts = 0

    def predict(self, tokens):
        """The token that follows, computed with no cache."""
        first, second = self.windows
        stored = self._entries(0, 0, list(enumerate(tokens)))
        inputs = [hash(tuple(stored[oldest(first, i) : i + 1])) for i in range(len(tokens))]
        stored = self._entries(1, 0, inputs)
        return _token(stored[oldest(second, len(tokens) - 1) :])

    def run(self, plan, in_flight=None):
        self._store_tokens(plan, in_flight)
        inputs = [[hash(self._read(c, 0, i)) for i in _positions(c)] for c in plan.chunks]
        self._store(plan, 1, inputs)
        for chunk in plan.chunks:
            self.most_drafts = max(self.most_drafts, chunk.num_drafts)
        return tuple(map(self._result, plan.chunks))

    def crash(self, plan, in_flight):
        """A step that dies after its first layer."""
        self._store_tokens(plan, in_flight)
        for chunk in plan.chunks:
            self._write(chunk, 1, [HALF_WRITTEN] * chunk.size)

    def _is_recurrent(self, layer):
        return not self.layout.shares_unwritten_blocks and self.windows[layer] == STATE_WINDOW

    def _entries(self, layer, start, inputs, state=None):
        """What the layer stores for these inputs, of which the first is at position `start`."""
        if not self._is_recurrent(layer):
            return inputs
        states = []
        for position, value in enumerate(inputs, start):
            state = State(position, hash((state or 0, value)))
            states.append(state)
        return states

    def _state_before(self, chunk, layer):
        if chunk.start == 0 or not self._is_recurrent(layer):
            return None
        state = self._load(chunk, layer, chunk.start - 1)
        if not isinstance(state, State) or state.position != chunk.start - 1:
            self.unfinished_states_read.append(chunk)
        return state

    def _store_tokens(self, plan, in_flight):
        inputs = [list(enumerate(input_tokens(c, in_flight), c.start)) for c in plan.chunks]
        self._store(plan, 0, inputs)

    def _store(self, plan, layer, inputs):
        """Chunks run side by side, so none can start from a state that another is to write."""
        states = [self._state_before(chunk, layer) for chunk in plan.chunks]
        for chunk, values, state in zip(plan.chunks, inputs, states, strict=True):
            self._write(chunk, layer, self._entries(layer, chunk.start, values, state))

    def _address(self, chunk, layer, slot):
        place, group = divmod(layer, len(chunk.tables))
        depth, offset = divmod(slot, self.layout.block_size)
        return self.memory[chunk.tables[group][depth]], (place, offset)

    def _write(self, chunk, layer, entries):
        for slot, entry in enumerate(entries, chunk.start):
            block, index = self._address(chunk, layer, slot)
            block[index] = entry

    def _load(self, chunk, layer, slot):
        block, index = self._address(chunk, layer, slot)
        return block.get(index, -1)

    def _read(self, chunk, layer, position):
        slots = range(oldest(self.windows[layer], position), position + 1)
        return tuple(self._load(chunk, layer, slot) for slot in slots)

    def _result(self, chunk):
        def after(position):
            return _token(self._read(chunk, 1, position))

        scoring = chunk.scoring
        scored = range(scoring.start, scoring.start + len(scoring.targets)) if scoring else ()
        assert all(position in _positions(chunk) for position in scored)
        end = chunk.start + chunk.size
        tokens = tuple(map(after, range(end - len(chunk.sample_specs), end)))
        asked = chunk.sample_specs and chunk.sample_specs[0].params.logprobs is not None
        return ChunkResult(
            token_ids=tokens,
            logprobs=tuple({token: Logprob(-token, 1)} for token in tokens if asked),
            prompt_logprobs=tuple({after(position): Logprob(0, 1)} for position in scored),
        )


class StepError(Exception):
    """The worker was told to fail."""


class FakeWorker:
    """Runs a model's steps in the order of their launches, as a device does."""

    def __init__(self, model):
        self.model = model
        self.fails_in = None  # "launch" or "wait"; in both cases a new step is left half done

    def launch(self, plan, previous=None):
        in_flight = previous.sampled if previous else {}
        if self.fails_in is None:
            return FakeLaunched(self, plan, self.model.run(plan, in_flight))
        self.model.crash(plan, in_flight)
        if self.fails_in == "launch":
            raise StepError
        garbage = [ChunkResult((0,) * len(chunk.sample_specs)) for chunk in plan.chunks]
        return FakeLaunched(self, plan, garbage)


class FakeLaunched:
    def __init__(self, worker, plan, results):
        self.plan = plan
        pairs = zip(plan.chunks, results, strict=True)
        self.sampled = {
            chunk.request_id: out.token_ids[0] for chunk, out in pairs if chunk.sample_specs
        }
        self._worker = worker
        self._results = results

    def wait(self):
        if self._worker.fails_in == "wait":
            raise StepError
        return self._results
