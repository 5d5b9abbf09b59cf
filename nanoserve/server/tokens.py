"""The routes that only turn text into token ids, or ids into text.

A prompt may be too long to be answered, since clients come here to find that out.
"""

from typing import TYPE_CHECKING

from nanoserve.server.conversation import read_messages, template_options
from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.fields import check_fields
from nanoserve.server.json_text import Json, Rows
from nanoserve.server.limits import MAX_DETOKENIZED, encode_limited
from nanoserve.server.protocol import parse_request, read_sampling
from nanoserve.server.template_defaults import TemplateDefaults
from nanoserve.support import checks

if TYPE_CHECKING:
    from nanoserve.engine import Engine

_FORM_FIELDS = ("response_format", "structured_outputs")  # a prompt may show their schema


def prompt_ids(engine: "Engine", body: Json, template: TemplateDefaults) -> list[int]:
    """What the model would read, if the body were sent for a completion or a chat completion."""
    check_fields(body, chat := "messages" in body)
    if not chat:
        checks.text("prompt", body["prompt"])
    if "truncate_prompt_tokens" in body:
        return parse_request(engine, body, chat=chat, template=template).prompts[0]
    if chat:
        options = template.applied_to(template_options(body))
        form = {name: body[name] for name in _FORM_FIELDS if name in body}
        params = read_sampling(engine.get_default_sampling_params(), form, chat)
        rendered = engine.session.inputs.chats.render(read_messages(body), params, **options)
        return encode_limited(
            rendered.tokenizer, rendered.text, engine.max_model_len, add_special_tokens=False
        )
    special = checks.flag("add_special_tokens", body.get("add_special_tokens", True))
    return encode_limited(
        engine.get_tokenizer(), body["prompt"], engine.max_model_len, add_special_tokens=special
    )


def tokenize(engine: "Engine", body: Json, template: TemplateDefaults) -> Json:
    body = dict(body)
    spelt = checks.flag("return_token_strs", body.pop("return_token_strs", False))
    if ("prompt" in body) == ("messages" in body):
        raise ValueError("send either prompt or messages")
    ids = prompt_ids(engine, body, template)
    spell = engine.get_tokenizer().convert_ids_to_tokens
    return {
        "count": len(ids),
        "max_model_len": engine.max_model_len,
        "tokens": Rows(ids),
        "token_strs": Rows(map(spell, ids)) if spelt else None,
    }


def detokenize(engine: "Engine", body: Json) -> Json:
    if "tokens" not in body:
        raise ApiError(400, "tokens is required", param="tokens")
    if others := body.keys() - {"model", "tokens"}:
        raise unsupported(min(others))
    ids = checks.listed("tokens", body["tokens"])
    tokenizer = engine.get_tokenizer()
    if len(ids) > (most := max(MAX_DETOKENIZED, engine.max_model_len)):
        raise ApiError(400, f"tokens has {len(ids)} items, and the limit is {most}", param="tokens")
    # A model may have, and generate, more ids than its tokenizer. Those have no text.
    last = max(len(tokenizer), engine.session.limits.vocab_size) - 1
    for token in ids:
        checks.integer("each id in tokens", token, 0, last)
    return {"prompt": tokenizer.decode(ids)}
