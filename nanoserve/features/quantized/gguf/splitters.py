"""How byte-level tokenizers cut text into words. A GGUF file gives only a name for that.

llama.cpp's converter picks the name by the ids of one test text, so tokenizers that differ
elsewhere can share a name. `choose_splitter` tells those apart by the rest of the file.
"""

from typing import Any, NamedTuple

from nanoserve.support import checks


class Splitter(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    adds_bos: bool = False  # unless the file says
    nfc: bool = False  # likewise


_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"


def _words(letters: str, digits: str) -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTIONS, f"{_BEFORE_WORD}[{letters}]+", digits, signs, _SPACES])


def _cased_words(suffix: str, digits: str) -> str:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    ends_lower = f"{_BEFORE_WORD}{upper}*{lower}+{suffix}"
    starts_upper = f"{_BEFORE_WORD}{upper}+{lower}*{suffix}"
    return "|".join([ends_lower, starts_upper, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_LLAMA3 = _words(r"\p{L}", r"\p{N}{1,3}")
_SPLITTERS = {
    ("gpt-2", "phi-2"): Splitter((_GPT2,)),
    ("olmo", "mpt"): Splitter((_GPT2,), nfc=True),
    ("smollm", "starcoder", "refact"): Splitter((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Splitter((_LLAMA3,), whole_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe"): Splitter((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): Splitter((_words(r"\p{L}", r"\p{N}"),), nfc=True),
    ("qwen35",): Splitter((_words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    ("tekken", "pixtral"): Splitter((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
    ("gpt-4o",): Splitter((_cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),)),
    ("bloom",): Splitter((r" ?[^(\s|[.,!?…。，、।۔،])]+",)),  # noqa: RUF001
}
SPLITTERS = {name: splitter for names, splitter in _SPLITTERS.items() for name in names}

# Ollama's files of these architectures name no splitter. Each has only ever had one.
_USUAL_NAMES = {"mistral3": "tekken", "gpt-oss": "gpt-4o"}
_LLAMA3_END_OF_TURN = 128009
_GRANITE_3_0_CONTEXT = 4096


def choose_splitter(metadata: dict[str, Any], tokens: list[str]) -> Splitter:
    architecture = str(metadata.get("general.architecture"))
    name = metadata.get("tokenizer.ggml.pre")
    if name in (None, "", "default"):
        is_llama3 = tokens[_LLAMA3_END_OF_TURN : _LLAMA3_END_OF_TURN + 1] == ["<|eot_id|>"]
        name = "llama-bpe" if is_llama3 else _USUAL_NAMES.get(architecture, name)
    splitter = SPLITTERS[checks.one_of("tokenizer.ggml.pre", name, SPLITTERS)]

    if architecture == "smollm3" and name == "smaug-bpe":
        # Its tokenizer.json is Llama 3's, which has words that no merges lead to.
        return splitter._replace(whole_words=True)
    if architecture in ("granite", "granitemoe") and name == "refact":
        # From Granite 3.1 on, tokenizer.json does not cut digits off first, as Refact's does.
        is_first_release = metadata.get(f"{architecture}.context_length") == _GRANITE_3_0_CONTEXT
        return splitter if is_first_release else SPLITTERS["gpt-2"]
    return splitter
