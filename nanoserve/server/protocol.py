"""Parses the body of an OpenAI request into an `ApiRequest`: token ids and checked parameters.

This is the slow part of accepting a request, and it needs no lock, so any thread may do it.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nanoserve.prompts import Adapter, TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.server.conversation import read_messages, template_options
from nanoserve.server.effort import thinking_budget
from nanoserve.server.errors import ApiError, refusing
from nanoserve.server.fields import SAMPLING, check_fields
from nanoserve.server.json_text import Json, present
from nanoserve.server.limits import MAX_CHOICES, MAX_TOP_LOGPROBS, fit_reply
from nanoserve.server.template_defaults import MODELS_OWN, TemplateDefaults
from nanoserve.server.truncation import drop_oldest
from nanoserve.session.jobs import Job
from nanoserve.session.tokenizing import PromptTooLongError
from nanoserve.support import checks
from nanoserve.text.replies import ReplyFormat

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ApiRequest:
    """One request to the API. Completion `i` of prompt `p` is its choice number `p * n + i`."""

    chat: bool
    prompts: list[list[int]]
    boundaries: list[int | None]  # each prompt's `kv_boundary`
    echoes: list[str] | None  # each prompt's text, if the answer starts with it
    params: SamplingParams
    reply: ReplyFormat | None
    adapter: Adapter | None
    cache_salt: str | None
    priority: int
    return_token_ids: bool
    stream: bool
    stream_usage: bool


def parse_request(
    engine: "Engine",
    body: Json,
    *,
    chat: bool,
    adapter: Adapter | None = None,
    template: TemplateDefaults = MODELS_OWN,
    may_drop_messages: bool = False,  # from a chat that is too long
) -> ApiRequest:
    with refusing():
        engine.session.inputs.prompts.require_generation()
    check_fields(body, chat)
    body = {name: whole(value) for name, value in body.items()}
    with refusing():
        params = read_sampling(engine.get_default_sampling_params(), body, chat)
        given = [read_messages(body)] if chat else one_or_many(body["prompt"])
        if len(given) * params.n > MAX_CHOICES:
            asked = f"n={params.n} for {len(given)} prompts"
            raise ValueError(f"{asked} is over the limit of {MAX_CHOICES} choices a request")
        if may_drop_messages:
            given = [_shortened(engine, given[0], params, body, template)]
        prompts = [
            _tokenize(engine, index, prompt, params, body, template)
            for index, prompt in enumerate(given)
        ]
        ids = [prompt.ids for prompt in prompts]
        params = fit_reply(ids, params, engine.max_model_len)
        if chat and params.thinking_token_budget is None:
            room = engine.max_model_len - len(ids[0])
            budget = thinking_budget(body, min(room, params.max_tokens or room))
            params = replace(params, thinking_token_budget=budget)
        if params.logprobs is not None:
            engine.get_tokenizer()  # refuses if there is none: the API names tokens by their text
        options = present(body.get("stream_options", {}), "stream_options")
        echo = checks.flag("echo", body.get("echo", False))
        return ApiRequest(
            chat=chat,
            prompts=ids,
            boundaries=[prompt.kv_boundary for prompt in prompts],
            echoes=[_text(engine, prompt, params) for prompt in prompts] if echo else None,
            params=params,
            reply=prompts[0].reply,
            adapter=adapter,
            cache_salt=body.get("cache_salt"),
            priority=engine.session.inputs.check_priority(body.get("priority", 0)),
            return_token_ids=checks.flag("return_token_ids", body.get("return_token_ids", False)),
            stream=checks.flag("stream", body.get("stream", False)),
            stream_usage=checks.flag("include_usage", options.get("include_usage", False)),
        )


def prepare(engine: "Engine", request: ApiRequest) -> Job:
    """Check all the prompts, compile any grammar, and build the engine's requests."""
    with refusing():
        salt = checks.text("cache_salt", "" if request.cache_salt is None else request.cache_salt)
        prompts = [
            TokenizedPrompt(
                None,
                ids,
                salt,
                boundary,
                reply=request.reply,
                adapter=request.adapter,
                priority=request.priority,
                # Clients without a salt may be strangers, and drafts show in timing.
                shares_output=bool(salt),
            )
            for ids, boundary in zip(request.prompts, request.boundaries, strict=True)
        ]
        groups = engine.session.inputs.prompt_groups(prompts, request.params)
    for group in groups:
        # A reply names its tokens itself. With a tokenizer, the group would decode every token of
        # its log-probabilities on the engine's thread, and all other requests would wait.
        group.tokenizer = None
    return Job(groups, request.stream)


def whole(value: Any) -> Any:
    """Turn 3.0 into 3, because data frames write integers as floats if a column has gaps."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value


def read_sampling(defaults: SamplingParams, body: Json, chat: bool) -> SamplingParams:
    given = {name: body[name] for name in SAMPLING if name in body}
    if "structured_outputs" in given:
        given["structured_outputs"] = present(body["structured_outputs"], "structured_outputs")
    if form := _response_format(body.get("response_format", {"type": "text"})):
        if "structured_outputs" in given:
            raise ValueError("response_format and structured_outputs both give a form; send one")
        given["structured_outputs"] = form
    if "logit_bias" in given:
        biases = present(given["logit_bias"], "logit_bias").items()
        given["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases}
    if isinstance(stop := given.get("stop"), str | list):  # a form's empty box means no stop string
        given["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if chat:
        limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
        given["max_tokens"] = checks.integer(limit, body[limit], 0) if limit in body else None
        top = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
        if checks.flag("logprobs", body.get("logprobs", False)):
            given["logprobs"] = top
        elif top:
            raise ValueError("top_logprobs needs logprobs to be true")
    elif body.get("logprobs", False) is not False:
        given["logprobs"] = checks.integer("logprobs", body["logprobs"], 0, MAX_TOP_LOGPROBS)
        given["prompt_logprobs"] = given["logprobs"] if body.get("echo") else None
    if checks.number("top_p", given.get("top_p", 1), 0, 1) == 0:  # OpenAI allows it
        given["top_p"] = 1e-9  # which keeps only the likeliest token
    return replace(defaults, **given)


def _response_format(value: Any) -> Json | None:
    form = present(value, "response_format")
    kinds = ("text", "json_object", "json_schema")
    if checks.one_of("the type of response_format", form.get("type"), kinds) != "json_schema":
        return {"json_object": True} if form["type"] == "json_object" else None
    if "schema" not in (stated := present(form.get("json_schema"), "response_format.json_schema")):
        raise ValueError("response_format.json_schema needs a schema")
    return {"json": stated["schema"]}


def one_or_many(prompt: Any) -> list[Any]:
    """A list of numbers is one prompt, of token ids."""
    many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return list(prompt) if many else [prompt]


def _shortened(
    engine: "Engine",
    messages: list[Json],
    params: SamplingParams,
    body: Json,
    template: TemplateDefaults,
) -> list[Json]:
    """A prompt that only just fitted would leave no room for the answer, so some is kept free."""
    context = engine.max_model_len
    room = min(params.max_tokens or context // 8, context // 2)
    options = template.applied_to(template_options(body))

    def fits(kept: list[Json]) -> bool:
        try:
            return (
                len(engine.session.inputs.chats.tokenize(kept, params, **options).ids) + room
                <= context
            )
        except PromptTooLongError:
            return False

    return drop_oldest(messages, fits)


def _tokenize(
    engine: "Engine",
    index: int,
    prompt: Any,
    params: SamplingParams,
    body: Json,
    template: TemplateDefaults,
) -> TokenizedPrompt:
    inputs = engine.session.inputs
    boundary = {"kv_boundary": body.get("kv_boundary")}
    try:
        if "messages" in body:
            options = template.applied_to(template_options(body))
            tokenized = inputs.chats.tokenize(prompt, params, **options)
        elif isinstance(prompt, str):
            special = checks.flag("add_special_tokens", body.get("add_special_tokens", True))
            tokenized = inputs.prompts.tokenize({"prompt": prompt, **boundary}, params, special)
        elif isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
            tokenized = inputs.prompts.tokenize({"prompt_token_ids": prompt, **boundary}, params)
        else:
            raise TypeError(f"prompt {index} must be text or token ids, not {checks.brief(prompt)}")
        inputs.prompts.check_length(tokenized, params)
    except PromptTooLongError as error:
        # LangChain looks for the words before the colon, and LiteLLM for those after it.
        message = (
            f"prompt is too long: this model's maximum context length is {engine.max_model_len} "
            f"tokens, output included, and prompt {index} has {error.size}"
        )
        raise ApiError(400, message, code="context_length_exceeded") from None
    return tokenized


def _text(engine: "Engine", prompt: TokenizedPrompt, params: SamplingParams) -> str:
    if prompt.text is not None and not params.truncate_prompt_tokens:
        return prompt.text
    return engine.get_tokenizer().decode(prompt.ids, params.skip_special_tokens)
