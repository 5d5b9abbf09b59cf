"""Reads a model's tokenizer and chat templates from its files, as transformers does."""

from typing import Any

import tokenizers
from tokenizers import AddedToken

from nanoserve.loading.files import ModelFiles
from nanoserve.loading.pipelines import Json, choose_pipeline
from nanoserve.text.tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MORE_TEMPLATES = "additional_chat_templates"


def load_tokenizer(files: ModelFiles, model_config: Json | None = None) -> Tokenizer | None:
    """`model_config` is for a folder that has no config.json of its own."""
    definition = files.text("tokenizer.json")
    if definition is None:
        return None
    config, model_config = (
        files.json("tokenizer_config.json"),
        model_config or files.json("config.json"),
    )
    added_apart: Json = {}
    if "added_tokens_decoder" not in config:  # older checkpoints have files for what it holds
        config |= files.json("special_tokens_map.json")
        added_apart = files.json("added_tokens.json")
    templates = _template_files(files)
    try:
        inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_padding()  # the file may keep the settings that training used
        inner.no_truncation()
        if isinstance(inner.model, tokenizers.models.BPE):
            inner.model.dropout = None  # it would split the same text differently each time
        inner.encode_special_tokens = bool(config.get("split_special_tokens"))
        if pipeline := choose_pipeline(inner, config, model_config):
            pipeline.install(inner, config)
            inner.model.ignore_merges = False
            usual = pipeline.named_tokens.items()
            config = {
                f"{r}_token": t for r, t in usual if inner.token_to_id(t) is not None
            } | config
        named = _add_tokens(inner, config, added_apart)
        tokenizer = Tokenizer(inner, named, templates or _stated_templates(config))
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(
            f"tokenizer.json or tokenizer_config.json of {files.name} is damaged: {error}"
        ) from error
    tokenizer.model_max_length = config.get("model_max_length") or tokenizer.model_max_length
    eos = model_config.get("eos_token_id")
    if tokenizer.eos_token is None and isinstance(eos, int) and eos >= 0:
        tokenizer.eos_token_id = eos
    return tokenizer


def _token(stated: str | Json, **forced: bool) -> AddedToken:
    entry: Json = {"content": stated} if isinstance(stated, str) else stated
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags | forced)


def _add_tokens(inner: tokenizers.Tokenizer, config: Json, added_apart: Json) -> dict[str, str]:
    """Register what the other files add to tokenizer.json. Returns tokens such as `eos_token`."""
    extra: Any = config.get("extra_special_tokens") or []
    roles = {key: token for key, token in config.items() if key.endswith("_token")}
    roles |= config.get("model_specific_special_tokens") or {}
    if isinstance(extra, dict):
        roles, extra = roles | extra, []
    named = {r: _token(t, special=True) for r, t in roles.items() if t and type(t) in (str, dict)}
    extra = extra or config.get("additional_special_tokens") or []
    special = [*named.values(), *(_token(token, special=True) for token in extra)]

    spellings = {token.content for token in special}
    present = inner.get_added_tokens_decoder()
    declared = {i: AddedToken(text) for text, i in added_apart.items()} | present
    declared |= {int(i): _token(t) for i, t in (config.get("added_tokens_decoder") or {}).items()}
    for index, token in sorted(declared.items()):
        if token != present.get(index):
            token.special |= token.content in spellings
            inner.add_tokens([token])
    known = {token.content for token in declared.values()}
    inner.add_tokens([token for token in special if token.content not in known])
    return {role: token.content for role, token in named.items()}


def _template_files(files: ModelFiles) -> dict[str, str]:
    """A hub is asked only for `tool_use`, which is the one that is chosen without being named."""
    names = {"tool_use", *(path.stem for path in files.folder.glob(f"{_MORE_TEMPLATES}/*.jinja"))}
    paths = {"default": "chat_template.jinja"} | {n: f"{_MORE_TEMPLATES}/{n}.jinja" for n in names}
    return {name: text for name, path in paths.items() if (text := files.text(path))}


def _stated_templates(config: Json) -> dict[str, str]:
    stated = config.get("chat_template") or {}
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    return {"default": stated} if isinstance(stated, str) else dict(stated)
