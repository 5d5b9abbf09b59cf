"""How much memory and time one request or one client may take. docs/server.md lists the limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nanoserve.sampling_params import SamplingParams
from nanoserve.server.errors import ApiError

if TYPE_CHECKING:  # `nanoserve --help` imports this file
    from nanoserve.text.tokenizer import Tokenizer

MAX_BODY = 4 * 2**20  # bytes
MAX_OPEN_BODIES = 512 * 2**20  # bytes of all the bodies that are being read or checked
MAX_JSON_PARTS = 250_000  # lists, objects and strings in a body
MAX_CHOICES = 256
MAX_INPUTS = 2048  # texts to embed, or documents to rerank
MAX_PAIRED_BYTES = MAX_BODY  # of the documents to rerank, each with the query
MAX_TOP_LOGPROBS = 20
MAX_ITEMS = {
    "stop": 16,
    "messages": 2048,
    "logit_bias": 1024,
    "stop_token_ids": 1024,
    "allowed_token_ids": 1024,
    "bad_words": 1024,
}
MAX_CHARACTERS = {"stop": 256, "bad_words": 64, "cache_salt": 1024}  # of each string
MAX_TOKENS = 10_000_000  # in all the choices of a request, each with its prompt
MAX_LOGPROBS = 3_000_000  # in a reply
MAX_DETOKENIZED = 250_000  # ids in one call of /detokenize, unless max_model_len is more
MAX_TOKENIZED = 1_000_000  # ids from /tokenize or count_tokens, unless max_model_len is more
MAX_TEMPLATE_GROWTH = 1_000_000  # characters that a rendered chat may have beyond its body's size
MAX_BACKLOG = 500_000  # tokens that a stream's reader may fall behind
_SLICE = 2**16  # characters


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeouts:
    """In seconds."""

    client: float = 60  # for a client to send a request, or to take the next piece of a reply
    shutdown: float = 25  # for open requests to finish; Kubernetes kills a process after 30
    stall: float = 60  # without progress, before /health fails


def encode_limited(
    tokenizer: "Tokenizer", text: str, max_model_len: int, *, add_special_tokens: bool
) -> list[int]:
    """Each token takes some 300 bytes meanwhile, so a huge text is first counted in slices."""
    most = max(MAX_TOKENIZED, max_model_len)
    if len(text.encode(errors="replace")) > most:
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False))
            if count > most * 1.01:  # a cut may add a few tokens
                message = f"the text is over the limit of {most:,} tokens for this route"
                raise ApiError(400, message, code="context_length_exceeded")
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def fit_reply(
    prompts: Sequence[Sequence[int]], params: SamplingParams, max_model_len: int
) -> SamplingParams:
    """Refuse a request whose reply could be too large. One without `max_tokens` is given one."""
    read = sum(map(len, prompts))
    n = params.n
    # For each limit: what it counts, its value, what prompts add, and what a new token adds.
    limits = [("tokens, counting each choice's prompt", MAX_TOKENS, n * read, n)]
    if params.logprobs is not None:
        each = n * (1 + max(1, params.logprobs))
        echoed = 0 if params.prompt_logprobs is None else read
        limits.append(("log-probabilities", MAX_LOGPROBS, each * echoed, each))
    rooms = [max_model_len - len(prompt) for prompt in prompts]
    if params.max_tokens is None:
        most = min((limit - fixed) // (each * len(prompts)) for _, limit, fixed, each in limits)
        if most >= max(rooms):
            return params
        params = replace(params, max_tokens=max(most, params.min_tokens, 1))
    written = sum(min(room, params.max_tokens or 0) for room in rooms)
    for what, limit, fixed, each in limits:
        if (size := fixed + each * written) > limit:
            message = (
                f"the reply could hold {size} {what}, and the limit is {limit}; "
                "send fewer prompts, or lower n, max_tokens or the number of log-probabilities"
            )
            raise ApiError(400, message, code="reply_too_large")
    return params
