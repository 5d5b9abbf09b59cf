"""What `embed`, `score` and `choose` return. These are plain data, like those in `outputs.py`."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Output = TypeVar("Output", bound="PoolingOutput")


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class PoolingOutput:
    num_cached_tokens: int = 0
    error: str | None = None  # why the engine could not compute it. Its result is then None
    _ids: NDArray[np.int32] = field(repr=False)  # a list would take more memory than a vector

    @property
    def prompt_token_ids(self) -> list[int]:
        ids: list[int] = self._ids.tolist()
        return ids

    @property
    def outputs(self: Output) -> Output:
        """vLLM keeps the result one level down, as in `output.outputs.embedding`."""
        return self


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class EmbeddingOutput(PoolingOutput):
    embedding: Floats | None = None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ScoringOutput(PoolingOutput):
    score: Any = None  # a float; or an array, if the model has several labels


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ChoiceOutput(PoolingOutput):
    probabilities: dict[str, float] | None = None  # among the options, in their order
