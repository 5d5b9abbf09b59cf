"""How likely each of some options is to follow a prompt.

Each option is a request: the prompt and the option, of which only the option's tokens are scored.
The requests share the prompt's blocks through the prefix cache, even within one step.
"""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanoserve.features.pooling.hooks import Wanted
from nanoserve.prompts import TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.chats import CHAT_OPTIONS
from nanoserve.session.inputs import InputProcessor
from nanoserve.session.request_group import RequestGroup
from nanoserve.step import common_length
from nanoserve.support import checks

SCORED = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False, seed=0)

Submit = Callable[[NDArray[np.int32], Wanted | None], RequestGroup]


class Question(NamedTuple):
    ids: NDArray[np.int32]  # that all options share
    endings: list[list[int]]  # each option's tokens after those
    cache_salt: str


def checked(options: Any) -> list[str]:
    texts = [checks.text("each option", option) for option in checks.listed("options", options)]
    if not texts or not all(texts) or len(set(texts)) < len(texts):
        raise ValueError("options must be one or more different texts, none of them empty")
    return texts


def one_or_many(prompts: Any) -> list[Any]:
    """A list of numbers is one prompt, and a list of messages is one conversation."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = checks.listed("prompts", prompts)
    is_one = _is_conversation(items) or (items and isinstance(items[0], numbers.Number))
    return [items] if is_one else items


def _is_conversation(prompt: Any) -> bool:
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and "role" in first


def read_question(
    inputs: InputProcessor, prompt: Any, options: list[str], chat_options: dict[str, Any]
) -> Question:
    """Each option is tokenised together with the prompt, as it would stand in a text.

    An option's first token may then take in the prompt's last characters, such as a space.
    """
    checks.known_names("keyword", chat_options, CHAT_OPTIONS)
    encode = inputs.prompts.encode
    if _is_conversation(prompt):
        chat = inputs.chats.render(prompt, **chat_options)
        encode = partial(encode, tokenizer=chat.tokenizer, add_special_tokens=False)
        given = TokenizedPrompt(chat.text, encode(chat.text))
    elif chat_options:
        raise TypeError(f"{next(iter(chat_options))} is for conversations, not plain prompts")
    else:
        encode = partial(encode, add_special_tokens=True)
        given = inputs.prompts.tokenize(prompt)
    if not given.ids:
        raise ValueError("it is empty; give at least one token")
    if given.text is None or given.chunk_ends:
        wholes = [given.ids + encode(option, add_special_tokens=False) for option in options]
    else:
        wholes = [encode(given.text + option) for option in options]
    shared = min(min(common_length(given.ids, whole), len(whole) - 1) for whole in wholes)
    if not shared:
        raise ValueError("an option joins its only token; end it with a space or a new line")
    for whole in wholes:
        inputs.prompts.check_length(TokenizedPrompt(None, whole), SCORED)
        inputs.check_ids("it", whole)
    endings = [whole[shared:] for whole in wholes]
    return Question(np.array(given.ids[:shared], np.int32), endings, given.cache_salt)


def start(
    ids: NDArray[np.int32], endings: Sequence[list[int]], submit: Submit
) -> list[RequestGroup]:
    groups = [submit(np.append(ids, ending), None) for ending in endings]
    for group in groups:
        # A request scores only the tokens that lack a score, and a cache hit may cover the rest.
        group.requests[0].prompt_logprobs += [{}] * (len(ids) - 1)
    return groups


def unfinished_because(group: RequestGroup) -> str | None:
    return group.error or ("it was aborted" if group.aborted else None)


def totals(groups: Sequence[RequestGroup], shared: int) -> tuple[list[float], str | None]:
    """Each option's log-probability, and the cause if one could not be computed."""
    if error := next(filter(None, map(unfinished_because, groups)), None):
        return [math.nan] * len(groups), error
    sums = []
    for group in groups:
        request = group.requests[0]
        rows = zip(request.tokens[shared:], request.prompt_logprobs[shared - 1 :], strict=True)
        sums.append(math.fsum(row[token].logprob for token, row in rows))
    return sums, None


def softmax(logprobs: Sequence[float]) -> list[float]:
    largest = max(logprobs)
    weights = [math.exp(logprob - largest) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
