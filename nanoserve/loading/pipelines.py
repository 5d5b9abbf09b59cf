"""How transformers' tokenizer classes split text, where that overrides tokenizer.json.

A class such as `LlamaTokenizer` takes only the vocabulary from the file. It brings its own steps
around it (a normaliser, a pre-tokenizer and a decoder), and its own names for special tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

Json = dict[str, Any]

QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Pipeline(NamedTuple):
    install: Callable[[Tokenizer, Json], None]  # takes the content of tokenizer_config.json
    byte_level: bool  # the kind of vocabulary that it is for; the other kind is SentencePiece's
    named_tokens: dict[str, str]


def join_pieces(*more: decoders.Decoder) -> decoders.Decoder:
    spaces = decoders.Replace("▁", " ")
    return decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), *more])


def _llama(tokenizer: Tokenizer, config: Json) -> None:
    """Llama 2's file starts each stretch of text with a space; this class, only the first."""
    spaced = config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if spaced else "never"
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
    tokenizer.decoder = join_pieces(decoders.Strip(" ", 1)) if spaced else join_pieces()


def _gemma(tokenizer: Tokenizer, config: Json) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
    tokenizer.decoder = join_pieces()


def _gpt2(tokenizer: Tokenizer, config: Json) -> None:
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")))


def _qwen2(tokenizer: Tokenizer, config: Json) -> None:
    to_bytes = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"), to_bytes]
    )


_LLAMA = Pipeline(_llama, False, {"unk": "<unk>", "bos": "<s>", "eos": "</s>"})
_BY_CLASS = {
    "Llama": _LLAMA,
    "CodeLlama": _LLAMA,
    "Gemma": Pipeline(_gemma, False, {r: f"<{r}>" for r in ("unk", "bos", "eos", "pad", "mask")}),
    "GPT2": Pipeline(_gpt2, True, dict.fromkeys(["unk", "bos", "eos"], "<|endoftext|>")),
    "Qwen2": Pipeline(_qwen2, True, dict.fromkeys(["unk", "eos", "pad"], "<|endoftext|>")),
}
# The class of a model type whose files name none.
_USUAL = {"gpt2": "GPT2", "qwen3": "Qwen2"} | dict.fromkeys(
    ["gemma2", "gemma3", "gemma3_text"], "Gemma"
)
# These types get this class whatever their files name. None leaves tokenizer.json as it is.
_FORCED = {"qwen2": "Qwen2", "phi3": None, "mistral": None, "ministral": None}


def choose_pipeline(tokenizer: Tokenizer, config: Json, model_config: Json) -> Pipeline | None:
    """As `AutoTokenizer` chooses, except that a class never meets another kind of vocabulary."""
    kind = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = str(declared).partition("Tokenizer")[0] if declared else _USUAL.get(kind)
    pipeline = _BY_CLASS.get(_FORCED.get(kind, name) or "")
    if pipeline and pipeline.byte_level:
        return pipeline if isinstance(tokenizer.decoder, decoders.ByteLevel) else None
    return pipeline if getattr(tokenizer.model, "byte_fallback", False) else None
