"""A model's tokenizer.json and chat template, behind the calls that transformers users know."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib import import_module
from itertools import accumulate
from typing import Any

import tokenizers

from nanoserve.support import checks
from nanoserve.text.chat_template import Message, render

_BATCHING_OPTIONS = ("padding", "truncation", "max_length", "return_tensors", "return_dict")
_SLICE = 2**16  # characters


class Encoded(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(fields)
        self.__dict__ = self


def _id_of(role: str) -> Any:
    """The id of a token such as `eos_token`. Setting either one changes the other."""

    def get(self: "Tokenizer") -> int | None:
        token = getattr(self, role)
        return None if token is None else self._inner.token_to_id(token)

    return property(get, lambda self, i: setattr(self, role, self.convert_ids_to_tokens(i)))


class Tokenizer:
    bos_token_id = _id_of("bos_token")
    eos_token_id = _id_of("eos_token")
    pad_token_id = _id_of("pad_token")
    unk_token_id = _id_of("unk_token")

    def __init__(
        self, inner: tokenizers.Tokenizer, named: dict[str, str], templates: dict[str, str]
    ) -> None:
        """`named` holds tokens such as `eos_token`, which templates get as variables."""
        self._inner = inner
        self._named = named
        self._templates = templates
        added = self._inner.get_added_tokens_decoder()
        self._special = {i: token.content for i, token in added.items() if token.special}
        self._is_byte_level = isinstance(self._inner.decoder, tokenizers.decoders.ByteLevel)
        self._pieces: dict[int, str] = {}

        self.chat_template = self._templates.get("default")
        self.bos_token, self.eos_token = self._named.get("bos_token"), self._named.get("eos_token")
        self.pad_token, self.unk_token = self._named.get("pad_token"), self._named.get("unk_token")
        self._size: int = self._inner.get_vocab_size()
        self.model_max_length = int(1e30)  # what transformers says when the files state none

    @property
    def vocab_size(self) -> int:
        """Without the added tokens, which `len` counts."""
        return int(self._inner.get_vocab_size(with_added_tokens=False))

    @property
    def all_special_tokens(self) -> list[str]:
        return list(self._special.values())

    @property
    def all_special_ids(self) -> list[int]:
        return list(self._special)

    def __len__(self) -> int:
        return self._size

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        return_tensors: str | None = None,
        padding: bool = False,
        truncation: bool | None = None,
        max_length: int | None = None,
    ) -> Encoded:
        if padding:
            raise TypeError("padding is not supported: prompts of any lengths share a batch")
        one = isinstance(text, str)
        texts = [text] if isinstance(text, str) else text
        cut: Any = {"truncation": truncation, "max_length": max_length}
        ids = [self.encode(each, add_special_tokens, **cut) for each in texts]
        fields = {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}
        if return_tensors is None:
            return Encoded(**{name: rows[0] if one else rows for name, rows in fields.items()})
        kind = checks.one_of("return_tensors", return_tensors, ("pt", "np"))
        convert = import_module({"pt": "torch", "np": "numpy"}[kind]).asarray
        return Encoded(**{name: convert(rows) for name, rows in fields.items()})

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        *,
        truncation: bool | None = None,
        max_length: int | None = None,
    ) -> list[int]:
        texts = [checks.text("text", text)]  # as a batch, since only that lets other threads run
        if not (truncation or (truncation is None and max_length)):
            return list(self._inner.encode_batch_fast(texts, False, add_special_tokens)[0].ids)
        (encoding,) = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        added = self._inner.num_special_tokens_to_add(False) if add_special_tokens else 0
        encoding.truncate(max(0, min(len(encoding), (max_length or self.model_max_length) - added)))
        return list(self._inner.post_process(encoding, None, add_special_tokens).ids)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens)))

    def decode(
        self,
        token_ids: int | Sequence[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        if clean_up_tokenization_spaces:
            raise TypeError("clean_up_tokenization_spaces is not supported: text stays as written")
        ids: Any = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = list(ids) if isinstance(ids, Iterable) else [ids]
        try:
            return str(self._inner.decode(ids, skip_special_tokens=skip_special_tokens))
        except OverflowError:
            raise ValueError(f"{checks.brief(ids)} holds a number that is no token id") from None

    def batch_decode(
        self, sequences: Iterable[Any], skip_special_tokens: bool = False, **options: Any
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **options) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        found = self._inner.token_to_id(tokens)
        return self.unk_token_id if found is None else found

    def convert_ids_to_tokens(self, ids: int | Iterable[int] | None) -> Any:
        if isinstance(ids, Iterable):
            return list(map(self.convert_ids_to_tokens, ids))
        return None if ids is None else self._inner.id_to_token(ids)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """Ids or text, or a list for many conversations. Other keywords go to the template."""
        if add_generation_prompt and continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message exclude each other")
        for option in _BATCHING_OPTIONS:
            if variables.get(option):
                raise TypeError(f"{option} is not supported: the result is a string or a list")
        source = template_source(self, chat_template, variables.get("tools") is not None)
        variables = {"tools": None, "documents": None, **self._named, **variables}
        variables["add_generation_prompt"] = add_generation_prompt

        def apply(messages: Any) -> str | list[int]:
            text = render(
                source, messages, variables, continue_final_message=continue_final_message
            )
            # The template writes BOS itself, if the model wants one.
            return self.encode(text, add_special_tokens=False) if tokenize else text

        items = checks.listed("a conversation", conversation)
        return (
            list(map(apply, items))
            if items and isinstance(items[0], list | tuple)
            else apply(items)
        )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._inner.get_vocab()))


def template_source(tokenizer: Tokenizer, chosen: str | None, has_tools: bool) -> str:
    """`chosen` is the name of one of the model's templates, or Jinja source."""
    if chosen is None:
        tool_use = has_tools and "tool_use" in tokenizer._templates
        chosen = "tool_use" if tool_use else tokenizer.chat_template
    if chosen is None:
        raise ValueError("this model has no chat template; pass chat_template, or a plain prompt")
    source = tokenizer._templates.get(checks.text("chat_template", chosen), chosen)
    if "{{" not in source and "{%" not in source:
        raise ValueError(f"chat_template must be Jinja source, not {checks.brief(source)}")
    return source


def is_shown(tokenizer: Tokenizer, token: int, *, skip_special_tokens: bool) -> bool:
    """False for a token that decoding leaves out. A model may have more ids than its tokenizer."""
    if skip_special_tokens and token in tokenizer._special:
        return False
    return tokenizer._inner.id_to_token(token) is not None


def special_tokens_in(tokenizer: Tokenizer, text: str) -> list[tuple[int, str]]:
    """The id and spelling of each special token that the text spells."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return [(token, tokenizer._special[token]) for token in ids if token in tokenizer._special]


def own_text(tokenizer: Tokenizer, token: int) -> str:
    """The text of an ordinary token after any whole character; empty if it takes more to tell."""
    if (piece := tokenizer._pieces.get(token)) is None:
        piece = tokenizer.decode(token, True) if tokenizer._is_byte_level else ""
        piece = tokenizer._pieces[token] = "" if "\N{REPLACEMENT CHARACTER}" in piece else piece
    return piece


def encode_within(
    tokenizer: Tokenizer, text: str, max_tokens: int, *, add_special_tokens: bool
) -> list[int] | None:
    """A prompt's ids, or None if it is far too long. An empty text stays empty, to be refused."""
    if _cannot_fit(tokenizer, text, max_tokens):
        return None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens) if text else []


def encode_end(
    tokenizer: Tokenizer, text: str, count: int, *, add_special_tokens: bool
) -> list[int]:
    """A text's last `count` ids. Of a huge text, only an end that is long enough is tokenised."""
    end = text[-(count + 16) * tokenizer._longest_token :]
    return tokenizer.encode(end, add_special_tokens=add_special_tokens)[-count:] if text else []


def _cannot_fit(tokenizer: Tokenizer, text: str, max_tokens: int) -> bool:
    """True if the text is far too long, seen by tokenising at most its start."""
    if len(text) <= max_tokens:
        return False
    if len(text) > max_tokens * tokenizer._longest_token:
        return True
    if len(text) <= 8 * max_tokens:  # it may well fit, and would be tokenised twice
        return False
    # A cut may break a token into its bytes, so that many of each slice do not count.
    slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
    counts = (len(tokenizer.encode(part, False)) - 4 * tokenizer._longest_token for part in slices)
    return any(total > max_tokens for total in accumulate(counts))
