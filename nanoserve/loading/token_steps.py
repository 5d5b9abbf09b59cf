"""Steps around a vocabulary, for tokenizers that are read from folders and from GGUF files alike.

SentencePiece writes a space as "▁", and may put one before a text so that its first word looks like
any other word. Models differ in which stretches of text between special tokens get that space.
"""

from typing import Literal

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors

# "each" is SentencePiece's own way: one more space before each stretch. "always" skips a stretch
# that already starts with a space. "first" is like "always", but only at the start of the text.
SpacePrefix = Literal["each", "always", "first", "never"]


def mark_spaces(tokenizer: Tokenizer, prefix: SpacePrefix) -> None:
    """Give a SentencePiece vocabulary its normaliser, pre-tokenizer and decoder."""
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    if prefix == "each":
        encoding.insert(0, normalizers.Prepend("▁"))
    tokenizer.normalizer = normalizers.Sequence(encoding)

    if prefix in ("always", "first"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prefix, split=False)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])

    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix != "never":
        decoding.append(decoders.Strip(" ", 1))
    tokenizer.decoder = decoders.Sequence(decoding)


def surround_prompts(tokenizer: Tokenizer, bos: str | None, eos: str | None) -> None:
    """Put these tokens before and after each text that is encoded with `add_special_tokens`."""
    template = ["$A"]
    if bos:
        template.insert(0, "bos")
    if eos:
        template.append("eos")
    marks = [
        {"id": role, "ids": [tokenizer.token_to_id(text)], "tokens": [text]}
        for role, text in {"bos": bos, "eos": eos}.items()
        if text
    ]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
