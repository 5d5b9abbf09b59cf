"""Parses the body of an embedding or a reranking request, and builds the engine's requests.

Embeddings follow OpenAI's schema. Reranking has the shape that Cohere, Jina and vLLM share. As in
`protocol.py`, nothing here needs a lock, so any thread may do it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nanoserve.prompts import Adapter
from nanoserve.server.errors import ApiError, refusing, unsupported
from nanoserve.server.fields import check_pooling_fields
from nanoserve.server.json_text import Json, present
from nanoserve.server.limits import MAX_CHOICES, MAX_INPUTS, MAX_PAIRED_BYTES
from nanoserve.server.pooling_reply import EmbeddingReply, PoolingReply, RerankReply
from nanoserve.server.protocol import one_or_many, whole
from nanoserve.server.template_defaults import TemplateDefaults
from nanoserve.session.calls import Call, Part
from nanoserve.session.inputs import InputProcessor
from nanoserve.session.tokenizing import PromptTooLongError
from nanoserve.support import checks

if TYPE_CHECKING:
    from nanoserve.engine import Engine

EMBEDDINGS = "/v1/embeddings"
RERANK = ("/v1/rerank", "/v2/rerank", "/rerank")

_OPTIONS = ("prompt_name", "truncate_prompt_tokens", "cache_salt", "priority")  # of both calls
_EMBEDDING_FIELDS = {*_OPTIONS, "model", "input", "encoding_format", "dimensions"}
_RERANK_FIELDS = {*_OPTIONS, "model", "query", "documents", "top_n", "return_documents"}


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    parts: list[Part[Any]]  # each takes no more of the queue than a completion's choices may
    reply: PoolingReply


def parse_pooling(
    engine: "Engine",
    path: str,
    body: Json,
    *,
    model: str,
    adapter: Adapter | None,
    template: TemplateDefaults,
) -> PoolingRequest:
    inputs = engine.session.inputs
    body = {name: whole(value) for name, value in body.items()}
    with refusing(), _refusing_long_texts():
        if path == EMBEDDINGS:
            return _embedding(inputs, body, model, adapter)
        return _reranking(inputs, body, model, adapter, template)


def paired_bytes(body: Json) -> int:
    """How much text a reranking request has tokenised: the query is read with each document."""
    with refusing():
        query, documents = _query_and_documents(body)
    return len(documents) * len(query.encode()) + sum(len(text.encode()) for text in documents)


def _embedding(
    inputs: InputProcessor, body: Json, model: str, adapter: Adapter | None
) -> PoolingRequest:
    if not inputs.prompts.refusal:
        routes = "/v1/completions or /v1/chat/completions"
        raise ValueError(f"{model} cannot embed. It writes text: call {routes}.")
    check_pooling_fields(body, ["input"], _EMBEDDING_FIELDS)
    texts = one_or_many(body["input"])
    _check_count("input", texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str | list):
            raise TypeError(f"input {index} must be text or token ids, not {checks.brief(text)}")
    form = checks.one_of(
        "encoding_format", body.get("encoding_format", "float"), ("float", "base64")
    )
    call = inputs.pooling(adapter).embed(texts, dimensions=body.get("dimensions"), **_options(body))
    return PoolingRequest(_parts(call), EmbeddingReply(model, in_base64=form == "base64"))


def _reranking(
    inputs: InputProcessor,
    body: Json,
    model: str,
    adapter: Adapter | None,
    template: TemplateDefaults,
) -> PoolingRequest:
    query, documents = _query_and_documents(body)
    if (size := paired_bytes(body)) > MAX_PAIRED_BYTES:
        raise ValueError(
            f"the documents, each with the query, have {size:,} bytes, and the limit is "
            f"{MAX_PAIRED_BYTES:,}; send fewer documents, or a shorter query"
        )
    top_n = checks.integer("top_n", body.get("top_n", 0), 0)  # as in vLLM, 0 means all
    echoes = checks.flag("return_documents", body.get("return_documents", True))
    call = inputs.pooling(adapter).score(
        query, documents, chat_template=template.template, **_options(body)
    )
    reply = RerankReply(model, top_n or len(documents), documents if echoes else None)
    return PoolingRequest(_parts(call), reply)


def _query_and_documents(body: Json) -> tuple[str, list[str]]:
    check_pooling_fields(body, ["query", "documents"], _RERANK_FIELDS)
    query = checks.text("query", body["query"])
    if not query:
        raise ValueError("query is empty; give at least one token")
    documents = checks.listed("documents", body["documents"])
    _check_count("documents", documents)
    return query, [_text_of(f"document {i}", document) for i, document in enumerate(documents)]


def _text_of(name: str, document: Any) -> str:
    if not isinstance(document, dict):
        return checks.text(name, document)
    fields = present(document, name)
    if others := fields.keys() - {"text"}:
        raise unsupported(min(others), name, fix="send only its text")
    return checks.text(f"the text of {name}", fields.get("text"))


def _check_count(name: str, items: list[Any]) -> None:
    if not 1 <= len(items) <= MAX_INPUTS:
        message = f"{name} has {len(items)} items; send from 1 to {MAX_INPUTS}"
        raise ApiError(400, message, param=name)


def _options(body: Json) -> Json:
    return {name: body[name] for name in _OPTIONS if name in body}


def _parts(call: Call[Any]) -> list[Part[Any]]:
    inputs = call.whole().inputs
    size = MAX_CHOICES // len(inputs[0].groups)
    return [Part(inputs[first : first + size]) for first in range(0, len(inputs), size)]


@contextmanager
def _refusing_long_texts() -> Iterator[None]:
    try:
        yield
    except PromptTooLongError as error:
        raise ApiError(400, str(error), code="context_length_exceeded") from None
