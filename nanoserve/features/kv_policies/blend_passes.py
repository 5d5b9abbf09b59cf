"""Blending as the scheduler sees it: three passes, each cut into chunks under the token budget.

    documents       the documents' uncached tokens, laid end to end, each document by itself
    first layers    every blended position, through the first two layers
    later layers    the tokens that are chosen to be recomputed

To the scheduler a pass is the request's first positions, as many as the pass has tokens. When one
pass ends, the request goes back to position 0 for the next. `blending.py` computes them.
"""

from nanoserve.cache.manager import BlockManager, live_blocks
from nanoserve.features.kv_policies.schedule import Blending, BlendPass, PolicySchedule
from nanoserve.request import Request
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import Chunk


class BlendPasses:
    def __init__(self, plain: BlockManager, request: Request, schedule: PolicySchedule) -> None:
        """Each document is a request of its own, to which no policy applies."""
        self._plain = plain
        self._request = request
        self._schedule = schedule
        self._documents = [
            Request(
                id=request.id,
                params=SamplingParams(max_tokens=0),
                tokens=request.tokens[start:end],
                max_length=end - start,
                cache_salt=request.cache_salt,
            )
            for start, end in schedule.document_spans()
        ]
        self.left: list[tuple[BlendPass, int]] = []  # with their lengths; the current one first

    def awaits_documents(self) -> bool:
        """Whether a cached block of one of the documents has yet to be written.

        Blending runs first in a step, so it cannot read blocks that the same step writes.
        """
        hits = map(self._plain.find_prefix, self._documents)
        blocks = self._plain.pool.blocks
        return not all(blocks[block].written for hit in hits for block in live_blocks(hit))

    def start(self) -> int:
        """Take the documents' blocks. Returns how many of their tokens are cached."""
        plain = self._plain
        schedule = self._schedule
        cached = 0
        for document in self._documents:
            cached += plain.admit(document, plain.find_prefix(document))
        for document in self._documents:
            plain.extend(document, document.num_unscheduled_tokens)
            self._request.held_blocks += document.held_blocks
        self._uncached = tuple(map(_uncached_part, self._documents))
        self.left = [("documents", schedule.blended - cached), ("first layers", schedule.blended)]
        self.left += [("later layers", schedule.recomputed)] if schedule.recomputed else []
        return cached

    def work(self) -> Blending:
        tokens = tuple(self._request.tokens[: self._schedule.blended])
        return Blending(self.left[0][0], tokens, self._uncached)

    def on_commit(self) -> None:
        request = self._request
        (stage, length) = self.left[0]
        if request.computed < length:
            return
        for document in self._documents if stage == "documents" else ():
            self._plain.commit(document, document.scheduled)
        del self.left[0]
        request.computed = 0 if self.left else self._schedule.blended
        request.scheduled = request.computed
        if not self.left:
            self.release()

    def release(self) -> None:
        while self._documents:
            document = self._documents.pop()
            self._request.held_blocks -= document.held_blocks
            self._plain.release(document)


def _uncached_part(document: Request) -> Chunk:
    tokens = tuple(document.tokens[document.computed :])
    return Chunk("", document.computed, len(tokens), tokens, document.tables, (), None)
