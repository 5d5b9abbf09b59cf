"""Reads a model's tokenizer and chat templates from its folder.

tokenizer.json decides how text is split, because the model was trained with it. The other files
name special tokens and may add some. transformers 5 lets `tokenizer_class` replace the file's way
of splitting, which gives other ids for SmolLM2, OLMo and more. Here the class only supplies the
special tokens that the files leave out.
"""

import json
from typing import Any

import tokenizers
from tokenizers import AddedToken

from nanoserve.loading.files import ModelFiles
from nanoserve.loading.token_steps import mark_spaces, surround_prompts
from nanoserve.text.tokenizer import Tokenizer

Json = dict[str, Any]

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MORE_TEMPLATES = "additional_chat_templates"
_END_OF_TEXT = "<|endoftext|>"
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# The special tokens that transformers' classes assume where the files name none. Each key is the
# start of a `tokenizer_class` or of a `model_type`.
_DEFAULT_TOKENS = {
    "llama": _LLAMA_TOKENS,
    "codellama": _LLAMA_TOKENS,
    "gemma": {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
    "gpt2": dict.fromkeys(["unk_token", "bos_token", "eos_token"], _END_OF_TEXT),
    "qwen": dict.fromkeys(["unk_token", "eos_token", "pad_token"], _END_OF_TEXT),
}


def load_tokenizer(files: ModelFiles, model_config: Json | None = None) -> Tokenizer | None:
    """`model_config` is for a folder that has no config.json of its own."""
    definition = files.text("tokenizer.json")
    if definition is None:
        return None
    config = files.json("tokenizer_config.json")
    model_config = model_config or files.json("config.json")
    legacy_added: Json = {}
    if "added_tokens_decoder" not in config:  # older checkpoints keep that in two other files
        config |= files.json("special_tokens_map.json")
        legacy_added = files.json("added_tokens.json")
    templates = _template_files(files)
    if not templates and not config.get("chat_template"):
        # Multimodal models, such as Mistral Small 3.1, may keep theirs with the image processor.
        config["chat_template"] = files.json("chat_template.json").get("chat_template")
    try:
        inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_padding()  # the file may keep the settings that training used
        inner.no_truncation()
        if isinstance(inner.model, tokenizers.models.BPE):
            inner.model.dropout = None  # it would split the same text differently each time
        config = _default_tokens(inner, config, model_config) | config
        named = _add_tokens(inner, config, legacy_added)
        if getattr(inner.model, "byte_fallback", False):
            _complete_sentencepiece(inner, config, named, str(model_config.get("model_type")))
            inner = _with_literal_tokens(inner)
        inner.encode_special_tokens = bool(config.get("split_special_tokens"))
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


def _default_tokens(
    inner: tokenizers.Tokenizer, config: Json, model_config: Json
) -> dict[str, str]:
    """Only added tokens count: Qwen's vocabulary, for one, has `<s>` as an ordinary word."""
    stated_class = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    kind = str(stated_class or model_config.get("model_type")).lower()
    added = {token.content for token in inner.get_added_tokens_decoder().values()}
    return {
        role: text
        for start, names in _DEFAULT_TOKENS.items()
        for role, text in names.items()
        if kind.startswith(start) and text in added
    }


def _complete_sentencepiece(
    inner: tokenizers.Tokenizer, config: Json, named: dict[str, str], model_type: str
) -> None:
    """Such a tokenizer.json was converted from tokenizer.model, and may have lost something."""
    if config.get("add_prefix_space") is False:
        mark_spaces(inner, "never")

    # Gemma 4 only repeats itself without a BOS, which the files of its first release left out.
    is_gemma4 = model_type.startswith("gemma4")
    asks_for_bos = inner.post_processor is None and config.get("add_bos_token")
    if (is_gemma4 or asks_for_bos) and not inner.num_special_tokens_to_add(False):
        surround_prompts(inner, named.get("bos_token"), None)


def _with_literal_tokens(inner: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A normaliser that puts a space before a text also puts one before each `normalized` token.

    Then "Hi</s>" does not hold the token </s>. Early fine-tunes of Llama 2 have such files.
    """
    adds_space = inner.normalizer is not None and inner.normalizer.normalize_str("a") == "▁a"
    if not adds_space:
        return inner
    if not any(token.normalized for token in inner.get_added_tokens_decoder().values()):
        return inner
    # A tokenizer keeps each token's normalised spelling for decoding, so it is built anew.
    definition = json.loads(inner.to_str())
    for token in definition["added_tokens"]:
        token["normalized"] = False
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _token(stated: str | Json, **forced: bool) -> AddedToken:
    entry: Json = {"content": stated} if isinstance(stated, str) else stated
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags | forced)


def _add_tokens(inner: tokenizers.Tokenizer, config: Json, legacy_added: Json) -> dict[str, str]:
    """Register what the other files add to tokenizer.json. Returns tokens such as `eos_token`."""
    extra: Any = config.get("extra_special_tokens") or []
    roles = {key: token for key, token in config.items() if key.endswith("_token")}
    roles |= config.get("model_specific_special_tokens") or {}
    if isinstance(extra, dict):
        roles = roles | extra
        extra = []
    named = {
        role: _token(token, special=True)
        for role, token in roles.items()
        if token and isinstance(token, str | dict)
    }
    extra = extra or config.get("additional_special_tokens") or []
    special = [*named.values(), *(_token(token, special=True) for token in extra)]

    spellings = {token.content for token in special}
    present = inner.get_added_tokens_decoder()
    declared = {i: AddedToken(text) for text, i in legacy_added.items()} | present
    for index, token in (config.get("added_tokens_decoder") or {}).items():
        declared[int(index)] = _token(token)
    for index, token in sorted(declared.items()):
        if token != present.get(index):
            token.special |= token.content in spellings
            inner.add_tokens([token])
    known = {token.content for token in declared.values()}
    inner.add_tokens([token for token in special if token.content not in known])
    return {role: token.content for role, token in named.items()}


def _template_files(files: ModelFiles) -> dict[str, str]:
    """The templates that have files of their own, by name.

    Beside the default, the hub is asked only for `tool_use`, which a chat with tools picks unasked.
    """
    names = {"tool_use", *(path.stem for path in files.folder.glob(f"{_MORE_TEMPLATES}/*.jinja"))}
    paths = {"default": "chat_template.jinja"}
    paths |= {name: f"{_MORE_TEMPLATES}/{name}.jinja" for name in names}
    sources = {name: files.text(path) for name, path in paths.items()}
    return {name: source for name, source in sources.items() if source}


def _stated_templates(config: Json) -> dict[str, str]:
    stated = config.get("chat_template") or {}
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    return {"default": stated} if isinstance(stated, str) else dict(stated)
