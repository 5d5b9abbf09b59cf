"""Reads the files of sentence-transformers, which say how hidden states become a vector or a score.

A checkpoint lists its steps in modules.json. A step that we lack is refused, and never left out.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.files import ModelFiles
from nanoserve.model.config import Settings
from nanoserve.support import checks

# Each takes float64 [tokens, hidden] and the first row's position. NumPy adds such rows in order.
POOLINGS: dict[str, Callable[[Any, int], Any]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / np.sqrt(len(rows)),
    "weightedmean": lambda rows, first: np.average(rows, 0, first + 1 + np.arange(len(rows))),
    "lasttoken": lambda rows, _: rows[-1],
}
# Older files have a flag for each, by these names.
_POOLING_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_POOLING_FLAGS["weightedmean"] = "weightedmean_tokens"
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}
_SEQUENCES = {(), ("Pooling",), ("Pooling", "Normalize"), ("LogitScore",)}  # after the Transformer
_KEYWORDS = ("model_args", "tokenizer_args", "config_args")  # in sentence_bert_config.json
_RENAMED_KEYWORDS = ("model_kwargs", "processor_kwargs", "config_kwargs")
_HARMLESS_KEYWORDS = {"trust_remote_code", "padding_side", "attn_implementation", "use_cache"}
_HARMLESS_KEYWORDS |= {"dtype", "torch_dtype"}
_UNSUPPORTED = ("query_length", "document_length", "query_expansion")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    poolings: tuple[str, ...] = ()  # their vectors are joined. There are none if it does not embed
    pools_prompt: bool = True  # whether the tokens of the prompt before each text count
    normalizes: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_length: int | None = None  # that it was trained for
    size: int | None = None  # of a vector, if the files cut it after normalising
    cuts_start: bool = False  # whether sentence-transformers would keep the end of a long text
    lowercases: bool = False
    uses_template: bool = False  # whether its inputs go through the chat template
    add_generation_prompt: bool = False
    yes_and_no: tuple[int, int] | None = None  # the tokens whose logits give a decoder's score
    activation: str | None = None  # of a score, if the files name one


def with_modules(checkpoint: Checkpoint) -> Checkpoint:
    """A checkpoint that has a modules.json. One that embeds needs no head, and may have none."""
    if not read_recipe(checkpoint).poolings:
        return checkpoint
    return replace(
        checkpoint, config=checkpoint.config | {"tie_word_embeddings": True}, embeds=True
    )


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    try:
        return _read(checkpoint.files, checkpoint.config) if checkpoint.files else Recipe()
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the sentence-transformers files of {checkpoint.name}: {error}") from None


def _read(files: ModelFiles, config: dict[str, Any]) -> Recipe:
    listed = files.text("modules.json")
    cuts_start = files.json("tokenizer_config.json").get("truncation_side") == "left"
    if listed is None:
        return Recipe(activation=_activation({}, config), cuts_start=cuts_start)
    try:
        folders = _folders(checks.listed("modules.json", json.loads(listed)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"modules.json is not valid JSON: {error}") from None
    model = Settings(files.json("config_sentence_transformers.json"))
    transformer = Settings(files.json("sentence_bert_config.json"))
    for name in _UNSUPPORTED:
        transformer.require(name, None)
    processing = dict(transformer.get("processing_kwargs", {}))
    template_options = Settings(processing.pop("chat_template", {}))
    if any(processing.values()) or template_options.keys() - {"add_generation_prompt"}:
        raise ValueError(
            f"processing_kwargs={checks.brief(transformer['processing_kwargs'])} is not supported"
        )

    stated = model.get("prompts", {})
    prompts = {name: checks.text("a prompt", text or "") for name, text in stated.items()}
    default = model.get("default_prompt_name")
    if default:
        checks.one_of("default_prompt_name", default, prompts)
    recipe = Recipe(
        normalizes="Normalize" in folders,
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        max_length=_max_length(transformer),
        size=model.size("truncate_dim") if "truncate_dim" in model else None,
        cuts_start=cuts_start,
        lowercases=transformer.flag("do_lower_case"),
        uses_template="message" in transformer.get("modality_config", ()),
        add_generation_prompt=template_options.flag("add_generation_prompt"),
        activation=_activation(model, config),
    )
    if "Pooling" in folders:
        pooling = _config_in(files, folders["Pooling"])
        includes_prompt = pooling.flag("include_prompt", True)
        return replace(recipe, poolings=_poolings(pooling), pools_prompt=includes_prompt)
    if "LogitScore" in folders:
        tokens = _config_in(files, folders["LogitScore"])
        yes, no = (
            checks.integer(key, tokens[key], 0) for key in ("true_token_id", "false_token_id")
        )
        return replace(recipe, yes_and_no=(yes, no))
    return recipe


def _max_length(transformer: Settings) -> int | None:
    """It also refuses any other keyword for transformers that could change a vector."""
    given: dict[str, Any] = {}
    for name in _KEYWORDS + _RENAMED_KEYWORDS:
        given |= transformer.get(name, {})
    if unknown := given.keys() - _HARMLESS_KEYWORDS - {"model_max_length"}:
        raise ValueError(f"the keyword {checks.brief(min(unknown))} is not supported")
    length = given.get("model_max_length", transformer.get("max_seq_length"))
    return None if length is None else checks.integer("max_seq_length", length, 1)


def _folders(modules: list[Any]) -> dict[str, str]:
    """Each module's folder, by the name of its class."""
    kinds = [checks.text("a module's type", module.get("type")) for module in modules]
    names = [kind.rpartition(".")[2] for kind in kinds]
    known = {"Transformer", *(name for sequence in _SEQUENCES for name in sequence)}
    for kind, name in zip(kinds, names, strict=True):
        if name not in known or not kind.startswith("sentence_transformers."):
            raise ValueError(
                f"the module {kind[:100]!r} is not supported, only {', '.join(sorted(known))}"
            )
    if names[:1] != ["Transformer"] or modules[0].get("path") or tuple(names[1:]) not in _SEQUENCES:
        raise ValueError(f"the modules {checks.brief(names)} are not supported in this order")
    paths = [checks.text("a module's path", module.get("path", "")) for module in modules]
    return dict(zip(names, paths, strict=True))


def _config_in(files: ModelFiles, folder: str) -> Settings:
    path = PurePosixPath(folder, "config.json")
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"the module's path {checks.brief(folder)} leaves the model's folder")
    files.require(str(path))
    return Settings(files.json(str(path)))


def _poolings(pooling: Settings) -> tuple[str, ...]:
    flags = {name: f"pooling_mode_{_POOLING_FLAGS.get(name, name)}" for name in POOLINGS}
    flagged = [name for name, flag in flags.items() if pooling.flag(flag)]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    names = [stated] if isinstance(stated, str) else stated
    return tuple(checks.one_of("pooling_mode", name, POOLINGS) for name in names)


def _activation(model: Mapping[str, Any], config: dict[str, Any]) -> str | None:
    """Three versions of sentence-transformers keep it in three places."""
    stated = (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return stated and checks.one_of("activation_fn", stated.rpartition(".")[2], ACTIVATIONS)
