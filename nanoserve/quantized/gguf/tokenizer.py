"""Rebuilds the original tokenizer from the vocabulary that a GGUF file holds."""

from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from nanoserve.loading.pipelines import QWEN_WORDS, join_pieces
from nanoserve.models.config import Settings
from nanoserve.support import checks
from nanoserve.text.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # types of token
MAX_PIECE = 256  # characters. Finding a piece's merges takes the square of its length
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one EOS, though chat models have several. These end a reply wherever they exist.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"}
_ENDS |= {"<|endoftext|>", "<|end_of_text|>", "<eos>"}
_ENDS |= {"<|return|>", "<|call|>", "<turn|>", "<|tool_response>"}


class Splitter(NamedTuple):
    """How a byte-level tokenizer cuts text into words. A file gives only its name."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    adds_bos: bool = False  # unless the file says
    nfc: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35 = QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


def _cased_words(suffix: str, digits: str) -> str:
    start, upper, lower = (
        r"[^\r\n\p{L}\p{N}]?",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    )
    words = f"{start}{upper}*{lower}+{suffix}|{start}{upper}+{lower}*{suffix}|{digits}"
    return words + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_SPLITTERS = {
    ("gpt-2", "phi-2"): Splitter((_GPT2,)),
    ("olmo",): Splitter((_GPT2,), nfc=True),
    ("smollm", "starcoder", "refact"): Splitter((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Splitter((_LLAMA3,), whole_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe"): Splitter((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): Splitter((QWEN_WORDS,), nfc=True),
    ("qwen35",): Splitter((_QWEN35,), nfc=True),
    ("tekken", "pixtral"): Splitter((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
    ("gpt-4o",): Splitter((_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),)),
    ("bloom",): Splitter((r" ?[^(\s|[.,!?…。，、।۔،])]+",)),  # noqa: RUF001
}
SPLITTERS = {name: splitter for names, splitter in _SPLITTERS.items() for name in names}


class Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        prefix, self._metadata = "tokenizer.ggml.", metadata
        self._architecture = str(metadata.get("general.architecture"))
        self.own = Settings(
            {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
        )
        self.tokens: list[str] = checks.listed("tokens", self.own.get("tokens", []))
        self.types = checks.listed(
            "token_type", self.own.get("token_type", [NORMAL] * len(self.tokens))
        )
        if len(self.types) != len(self.tokens):
            raise ValueError(f"it has {len(self.types)} token types for {len(self.tokens)} tokens")

    def end_ids(self) -> list[int]:
        named = [self.own.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
        added = {
            text: i
            for i, text in enumerate(self.tokens)
            if self.types[i] in (CONTROL, USER_DEFINED)
        }
        # gpt-oss ends each message with <|end|>, and a reply may have several.
        within = added.get("<|end|>") if "<|return|>" in added else None
        spelt = [i for text, i in added.items() if text in _ENDS]
        return [i for i in named + spelt if i not in (None, within)]

    def tokenizer(self) -> Tokenizer | None:
        kind = self.own.get("model", "none")
        if kind in ("none", "no_vocab"):
            return None
        checks.one_of("the tokenizer's model", kind, ("gpt2", "llama", "gemma4"))
        inner, adds_bos = self._byte_level() if kind == "gpt2" else (self._sentencepiece(), True)
        ids = {role: self.own.get(f"{stored}_token_id", -1) for role, stored in _ROLES.items()}
        named = {role: self.tokens[i] for role, i in ids.items() if i in range(len(self.tokens))}
        wanted = {
            "bos": self.own.flag("add_bos_token", adds_bos),
            "eos": self.own.flag("add_eos_token"),
        }
        marks = [role for role in wanted if wanted[role] and role in named]
        inner.post_processor = processors.TemplateProcessing(
            [part for part in ("bos", "$A", "eos") if part == "$A" or part in marks],
            special_tokens=[
                {"id": role, "ids": [ids[role]], "tokens": [named[role]]} for role in marks
            ],
        )
        key = "tokenizer.chat_template"
        templates = {
            name.removeprefix(key).removeprefix(".") or "default": checks.text(name, source)
            for name, source in self._metadata.items()
            if name == key or name.startswith(f"{key}.")
        }
        return Tokenizer(inner, {f"{role}_token": text for role, text in named.items()}, templates)

    def _ids(self, tokens: list[str]) -> dict[str, int]:
        """Without the fillers with which the converter pads the vocabulary to the model's size."""
        pairs = reversed(list(enumerate(tokens)))  # of two equal tokens, the first counts
        return {text: i for i, text in pairs if text != f"[PAD{i}]"}

    def _added(self, ids: dict[str, int], eats_space: bool = False) -> list[AddedToken]:
        return [
            AddedToken(
                text,
                special=self.types[i] != USER_DEFINED,
                normalized=False,
                rstrip=eats_space and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, i in reversed(ids.items())
            if self.types[i] in (UNKNOWN, CONTROL, USER_DEFINED)
        ]

    def _stated_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges = [
            (left, right)
            for left, _, right in (m.partition(" ") for m in self.own.get("merges", []))
        ]
        if not all(left + right in ids for left, right in merges):
            raise ValueError("a merge gives a token that is not in the vocabulary")
        return merges

    def _implied_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Any two pieces merge into the piece that they spell together."""
        scores = self.own.get("scores", [])
        by_id = self._architecture.startswith("gemma") or not scores
        ranked = sorted(ids, key=lambda piece: (0 if by_id else -scores[ids[piece]], ids[piece]))
        return [
            (piece[:cut], piece[cut:])
            for piece in ranked
            if len(piece) <= MAX_PIECE
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]

    def _byte_level(self) -> tuple[tokenizers.Tokenizer, bool]:
        splitter = SPLITTERS[checks.one_of("tokenizer.ggml.pre", self.own.get("pre"), SPLITTERS)]
        ids = self._ids(self.tokens)
        merges = self._stated_merges(ids)
        inner = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=splitter.whole_words))
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
        inner.normalizer = normalizers.Sequence([normalizers.NFC()] * splitter.nfc)
        inner.decoder = decoders.ByteLevel()
        inner.add_tokens(self._added(ids))
        return inner, splitter.adds_bos

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        """Only Gemma 4's file has merges."""
        ids = self._ids([text.replace(" ", "▁") for text in self.tokens])
        stated = self.own["model"] == "gemma4"
        merges = self._stated_merges(ids) if stated else self._implied_merges(ids)
        unknown = next((text for text, i in ids.items() if self.types[i] == UNKNOWN), None)
        inner = tokenizers.Tokenizer(
            BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        spaced = self.own.flag("add_space_prefix", not stated)
        steps = [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
        inner.decoder = join_pieces(*[decoders.Strip(" ", 1)] * spaced)
        inner.add_tokens(self._added(ids, eats_space=self._architecture == "phi3"))
        return inner
