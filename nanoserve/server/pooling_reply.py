"""Gathers the vectors or the scores of one request, and formats them as its reply."""

import base64
import uuid
from abc import ABC, abstractmethod
from typing import Any

from nanoserve.pooling_outputs import Floats
from nanoserve.server.errors import ApiError, failed_completion
from nanoserve.server.json_text import Json, Rows
from nanoserve.session.calls import Part


class PoolingReply(ABC):
    def __init__(self, model: str) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._model = model
        self._results: list[Any] = []

    def add(self, part: Part[Any]) -> None:
        """Take the next finished part. Raises an `ApiError` if one of its inputs has failed."""
        for output in part.outputs():
            if output.error:
                raise failed_completion(f"input {len(self._results)}: {output.error}")
            self._results.append(self._result_of(output))
            self.prompt_tokens += len(output.prompt_token_ids)
            self.cached_tokens += output.num_cached_tokens

    @abstractmethod
    def whole(self) -> Json:
        """The body, for `json_pieces`. Its long lists are made only as they are written."""

    @abstractmethod
    def _result_of(self, output: Any) -> Any:
        """What the body needs of one input's output."""

    def _head(self, kind: str) -> Json:
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return {"id": f"{kind}-{uuid.uuid4().hex}", "model": self._model, "usage": usage}


class EmbeddingReply(PoolingReply):
    def __init__(self, model: str, *, in_base64: bool) -> None:
        super().__init__(model)
        self._in_base64 = in_base64

    def whole(self) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(self._results)
        )
        return {**self._head("embd"), "object": "list", "data": data}

    def _result_of(self, output: Any) -> Any:
        return output.embedding

    def _encoded(self, vector: Floats) -> str | Rows:
        if self._in_base64:
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return Rows(vector.tolist())


class RerankReply(PoolingReply):
    def __init__(self, model: str, top_n: int, documents: list[str] | None) -> None:
        """The `documents` are those that the reply repeats."""
        super().__init__(model)
        self._top_n = top_n
        self._documents = documents

    def whole(self) -> Json:
        scores = self._results
        order = sorted(range(len(scores)), key=lambda index: -scores[index])  # ties keep theirs
        return {**self._head("rerank"), "results": map(self._ranked, order[: self._top_n])}

    def _result_of(self, output: Any) -> Any:
        if not isinstance(output.score, float):
            raise ApiError(
                400,
                f"{self._model} gives {len(output.score)} labels for a pair, and ranking needs "
                "one score; call score() in Python to get them all",
            )
        return output.score

    def _ranked(self, index: int) -> Json:
        result = {"index": index, "relevance_score": self._results[index]}
        if self._documents:
            result["document"] = {"text": self._documents[index]}
        return result
