"""A model's tokenizer.json and chat template, behind the calls that transformers users know.

`encode` and `decode`, which are all that a plain prompt needs, are in codec.py.
"""

from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import tokenizers

from nanoserve.support import checks
from nanoserve.text.chat_template import Message, render
from nanoserve.text.codec import Codec

_BATCHING_OPTIONS = ("padding", "truncation", "max_length", "return_tensors", "return_dict")


class Encoded(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(fields)
        self.__dict__ = self


def _id_of(role: str) -> Any:
    """A property such as `eos_token_id`. Setting either the id or the token changes the other."""

    def get_id(self: "Tokenizer") -> int | None:
        token = getattr(self, role)
        return None if token is None else self._inner.token_to_id(token)

    def set_id(self: "Tokenizer", token_id: int | None) -> None:
        setattr(self, role, self.convert_ids_to_tokens(token_id))

    return property(get_id, set_id)


class Tokenizer(Codec):
    bos_token_id = _id_of("bos_token")
    eos_token_id = _id_of("eos_token")
    pad_token_id = _id_of("pad_token")
    unk_token_id = _id_of("unk_token")

    def __init__(
        self, inner: tokenizers.Tokenizer, named: dict[str, str], templates: dict[str, str]
    ) -> None:
        """`named` holds tokens such as `eos_token`, which templates get as variables."""
        super().__init__(inner)
        self._named = named
        self._templates = templates
        self._size: int = inner.get_vocab_size()
        self.chat_template = templates.get("default")
        self.bos_token = named.get("bos_token")
        self.eos_token = named.get("eos_token")
        self.pad_token = named.get("pad_token")
        self.unk_token = named.get("unk_token")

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
        texts = [text] if isinstance(text, str) else text
        ids = [
            self.encode(each, add_special_tokens, truncation=truncation, max_length=max_length)
            for each in texts
        ]
        fields = {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}
        if return_tensors is None and isinstance(text, str):
            return Encoded(**{name: rows[0] for name, rows in fields.items()})
        if return_tensors is None:
            return Encoded(**fields)
        kind = checks.one_of("return_tensors", return_tensors, ("pt", "np"))
        convert = import_module({"pt": "torch", "np": "numpy"}[kind]).asarray
        return Encoded(**{name: convert(rows) for name, rows in fields.items()})

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens)))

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
        is_batch = bool(items) and isinstance(items[0], list | tuple)
        return [apply(messages) for messages in items] if is_batch else apply(items)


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
