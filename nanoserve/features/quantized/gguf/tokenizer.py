"""Rebuilds the original tokenizer from the vocabulary that a GGUF file holds.

The aim is the ids that the model was trained with. A file does not record all that decides them,
and published files have mistakes, so some of it is worked out from the rest of the file.
"""

import re
from typing import Any, cast

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from nanoserve.features.quantized.gguf.splitters import choose_splitter
from nanoserve.features.quantized.gguf.token_types import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    ending_ids,
    repaired_types,
)
from nanoserve.loading.token_steps import SpacePrefix, mark_spaces, surround_prompts
from nanoserve.model.config import Settings
from nanoserve.support import checks
from nanoserve.text.chat_template import render
from nanoserve.text.tokenizer import Tokenizer

MAX_PIECE = 256  # characters. Finding a piece's merges takes the square of its length
_PREFIX = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BAICHUAN_2_SIZE = 125_696
_LLAMA_2_SIZES = range(32_000, 33_000)  # also of Mistral and Phi-3, with their added tokens


class Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata
        self._architecture = str(metadata.get("general.architecture"))
        stated = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
        self._kind = stated.get("model", "none")
        self._is_gemma4 = "gemma4" in (self._architecture, self._kind)
        if self._kind == "llama" and not self._is_gemma4:
            stated = _SENTENCEPIECE_IDS | stated
        self.settings = Settings(stated)

        self.tokens: list[str] = checks.listed("tokens", self.settings.get("tokens", []))
        if not all(isinstance(text, str) for text in self.tokens):
            raise ValueError("its tokens are not all text")
        types = self._for_each_token("token_type", NORMAL)
        scores = self._for_each_token("scores", 0.0) if self._kind == "llama" else []
        # A converter that had only tokenizer.json gives all tokens one score.
        self._scores = scores if len(set(scores)) > 1 else []
        named = self._named_ids("bos", "eos", "eot", "eom")
        self.types = repaired_types(self.tokens, types, named, self._scores)

    def end_ids(self) -> list[int]:
        named = self._named_ids("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
        # Ollama keeps the list from generation_config.json.
        named += checks.listed("eos_token_ids", self.settings.get("eos_token_ids", []))
        return ending_ids(self.tokens, self.types, named)

    def tokenizer(self) -> Tokenizer | None:
        if self._kind in ("none", "no_vocab"):
            return None
        checks.one_of("the tokenizer's model", self._kind, ("gpt2", "llama", "gemma4"))
        self.settings.require("normalizer.lowercase", False)
        self.settings.require("normalizer.strip_accents", False)
        inner, adds_bos = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()

        # Early files of Gemma 4 say that it needs no BOS, without which it only repeats itself.
        adds_bos = self._is_gemma4 or self.settings.flag("add_bos_token", adds_bos)
        named = self._named_tokens()
        bos = named.get("bos_token") if adds_bos else None
        eos = named.get("eos_token") if self.settings.flag("add_eos_token") else None
        surround_prompts(inner, bos, eos)
        return Tokenizer(inner, named, self._templates())

    def _for_each_token(self, key: str, default: float) -> list[Any]:
        values = checks.listed(key, self.settings.get(key, [default] * len(self.tokens)))
        if len(values) != len(self.tokens):
            name = "token types" if key == "token_type" else key
            raise ValueError(f"it has {len(values)} {name} for {len(self.tokens)} tokens")
        return values

    def _named_ids(self, *roles: str) -> list[int]:
        ids = [self.settings.get(f"{role}_token_id", -1) for role in roles]
        return [index for index in ids if isinstance(index, int) and index >= 0]

    def _named_tokens(self) -> dict[str, str]:
        return {
            name: self.tokens[index]
            for name, role in _ROLES.items()
            for index in self._named_ids(role)
            if index < len(self.tokens)
        }

    def _templates(self) -> dict[str, str]:
        key = "tokenizer.chat_template"
        return {
            name.removeprefix(key).removeprefix(".") or "default": checks.text(name, source)
            for name, source in self._metadata.items()
            if name == key or name.startswith(f"{key}.")
        }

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
            for left, _, right in (m.partition(" ") for m in self.settings.get("merges", []))
        ]
        if not all(left + right in ids for left, right in merges):
            raise ValueError("a merge gives a token that is not in the vocabulary")
        return merges

    def _implied_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Any two pieces merge into the piece that they spell together, the best piece first."""
        ranked = sorted(ids, key=ids.__getitem__)  # SentencePiece numbers pieces as it learns them
        if self._architecture.startswith("gemma"):
            pass  # The converter overwrites the scores of its runs of spaces and of newlines.
        elif self._scores:
            ranked.sort(key=lambda piece: -self._scores[ids[piece]])
        elif len(self.tokens) in _LLAMA_2_SIZES:
            # In these vocabularies, runs of spaces have low ids and yet the worst score.
            ranked.sort(key=lambda piece: not piece.strip("▁"))
        return [
            (piece[:cut], piece[cut:])
            for piece in ranked
            if len(piece) <= MAX_PIECE
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]

    def _byte_level(self) -> tuple[tokenizers.Tokenizer, bool]:
        """The tokenizer, and whether such models get a BOS if their file does not say."""
        splitter = choose_splitter(self._metadata, self.tokens)
        ids = self._ids(self.tokens)
        merges = self._stated_merges(ids)
        inner = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=splitter.whole_words))
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
        if self.settings.flag("normalizer.nfc", splitter.nfc):
            inner.normalizer = normalizers.NFC()
        inner.decoder = decoders.ByteLevel()
        inner.add_tokens(self._added(ids))
        return inner, splitter.adds_bos

    def _sentencepiece(self) -> tuple[tokenizers.Tokenizer, bool]:
        """Only Gemma 4 has merges to read, also in Ollama's files, which call its model `llama`."""
        self.settings.require("normalizer.nfc", False)
        ids = self._ids([text.replace(" ", "▁") for text in self.tokens])
        has_merges = self._is_gemma4 and "merges" in self.settings
        merges = self._stated_merges(ids) if has_merges else self._implied_merges(ids)
        unknown = next((text for text, i in ids.items() if self.types[i] == UNKNOWN), None)
        inner = tokenizers.Tokenizer(
            BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        mark_spaces(inner, self._space_prefix(ids))
        # Phi-3's markers swallow the spaces after them, also in its conversions to a Llama.
        names = f"{self._architecture} {self._metadata.get('general.name')}"
        is_phi3 = re.search(r"\bphi[- ]?3", names, re.IGNORECASE) is not None
        inner.add_tokens(self._added(ids, eats_space=is_phi3))
        return inner, True

    def _space_prefix(self, ids: dict[str, int]) -> SpacePrefix:
        # Gemma and Baichuan 2 were trained without the space, which not every converter records.
        is_gemma = self._is_gemma4 or self._architecture.startswith("gemma")
        is_baichuan2 = self._architecture == "baichuan" and len(self.tokens) == _BAICHUAN_2_SIZE
        if not self.settings.flag("add_space_prefix", not (is_gemma or is_baichuan2)):
            return "never"
        key = "metaspace.prepend_scheme"
        if key in self.settings:
            schemes = ("always", "first", "never")
            return cast(SpacePrefix, checks.one_of(key, self.settings[key], schemes))
        return "first" if self._template_writes_the_space(ids) else "each"

    def _template_writes_the_space(self, ids: dict[str, int]) -> bool:
        """Mistral's later templates do, because their tokenizer adds none after a special token."""
        source = self._templates().get("default")
        if source is None:
            return False
        talk = [{"role": "user", "content": "Hi"}]
        try:
            text = render(source, talk, self._named_tokens(), continue_final_message=False)
        except ValueError:
            return False  # Plain prompts still work, and a chat reports the template's error.
        return "<s> [INST]" in text or ("[INST]" in ids and "[INST] Hi" in text)
