"""Prompt lookup: find the last few tokens earlier in the request, and guess what followed them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nanoserve.features.speculative.proposer import DraftRequest

SIZES = (4, 3, 2)  # the longest match is trusted first


@dataclass
class _Index:
    # For each n-gram, the position of the token that followed its latest occurrence.
    follower: dict[tuple[int, ...], int] = field(default_factory=dict)
    indexed: int = 0  # positions before this one are already in `follower`


class NgramProposer:
    def __init__(self) -> None:
        self._indexes: dict[str, _Index] = defaultdict(_Index)

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [self._guess(request) for request in requests]

    def forget(self, request_id: str) -> None:
        self._indexes.pop(request_id, None)

    def _guess(self, request: DraftRequest) -> list[int]:
        tokens = request.token_ids
        index = self._indexes[request.request_id]
        for size in SIZES:
            for position in range(max(index.indexed, size), len(tokens)):
                index.follower[tokens[position - size : position]] = position
        index.indexed = len(tokens)
        for size in SIZES:
            if start := index.follower.get(tokens[-size:]):
                # If the match is near the end, the text is repeating, so the guess repeats too.
                return [
                    tokens[start + i % (len(tokens) - start)] for i in range(request.max_drafts)
                ]
        return []
