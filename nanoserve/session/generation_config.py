"""What a model's generation_config.json asks for. Each key is applied, harmless or refused.

Keys that appear in no table here change no token. They tune caches and drafts, or limit the time,
length and number of transformers' results, or transformers does not know them either.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nanoserve.sampling_params import SamplingParams
from nanoserve.support import checks

if TYPE_CHECKING:  # it imports torch, which a batch that has nothing to do need not wait for
    from nanoserve.loading.checkpoint import Checkpoint

# These become the default SamplingParams, under these names.
_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
# These are not implemented. Each may have only a value that turns it off.
_REFUSED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "min_length": (0, 1),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "sequence_bias": ([], {}),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "force_words_ids": ([],),
    "constraints": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}


@dataclass(frozen=True)
class GenerationConfig:
    defaults: SamplingParams  # for a request that brings none
    eos_ids: frozenset[int]
    suppressed: frozenset[int]  # tokens that no request samples
    suppressed_first: frozenset[int]  # tokens that start no output, the former included


def read_generation_config(
    checkpoint: "Checkpoint", tokenizer_eos: int | None, vocab_size: int, *, only_eos: bool
) -> GenerationConfig:
    """As in transformers, config.json stands in if there is no generation_config.json."""
    stated = checkpoint.generation_config or checkpoint.config
    stated = {key: value for key, value in stated.items() if value is not None}
    eos = stated.get("eos_token_id")
    for config_json in (checkpoint.config, checkpoint.config.get("text_config") or {}):
        eos = config_json.get("eos_token_id") if eos is None else eos
    eos = [*(eos if isinstance(eos, list) else [eos]), tokenizer_eos]
    source = "generation_config.json" if checkpoint.generation_config else "config.json"
    try:
        eos_ids = _ids("eos_token_id", [token for token in eos if token is not None], vocab_size)
        return _read({} if only_eos else stated, eos_ids, vocab_size)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{source} of {checkpoint.name}: {error}. To read only its EOS ids, use "
            "generation_config='vllm'"
        ) from None


def _read(stated: Mapping[str, Any], eos_ids: frozenset[int], vocab_size: int) -> GenerationConfig:
    for key, neutral in _REFUSED.items():
        if key in stated and stated[key] not in neutral:
            raise ValueError(f"{key}={checks.brief(stated[key])} is not supported")
    defaults = {name: stated[key] for key, name in _DEFAULTS.items() if key in stated}
    defaults["max_tokens"] = defaults.get("max_tokens") or max(256, defaults.get("min_tokens", 0))
    if stated.get("do_sample") is False:  # if the file states a temperature too, that is meant
        defaults.setdefault("temperature", 0)

    suppressed = _ids("suppress_tokens", stated.get("suppress_tokens", []), vocab_size)
    for word in checks.listed("bad_words_ids", stated.get("bad_words_ids", [])):
        if len(checks.listed("each of bad_words_ids", word)) != 1:
            raise ValueError(f"bad_words_ids supports single tokens, and not {checks.brief(word)}")
        suppressed |= _ids("bad_words_ids", word, vocab_size) - eos_ids
    first = _ids("begin_suppress_tokens", stated.get("begin_suppress_tokens", []), vocab_size)
    return GenerationConfig(SamplingParams(**defaults), eos_ids, suppressed, suppressed | first)


def _ids(name: str, stated: Any, vocab_size: int) -> frozenset[int]:
    """Those that the model can sample at all."""
    ids = (checks.integer(f"each id of {name}", token) for token in checks.listed(name, stated))
    return frozenset(token for token in ids if 0 <= token < vocab_size)
