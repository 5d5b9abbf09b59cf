"""Follows a form without a model, over a vocabulary of single bytes."""

import random
from functools import cache
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nanoserve import StructuredOutputsParams
from nanoserve.features.structured.grammars import GrammarWriter
from nanoserve.features.structured.matcher import Compiler

STOP = 256
THINK = 257
_STRUCTURE = b'"{}[],'
_CLOSING = b'"}]'


@cache
def compiler():
    """Token n is the byte n. The special tokens `<stop>` and `<think>` follow."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary |= {chr(256 + number): byte for number, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<stop>", "<think>"])
    return Compiler(SimpleNamespace(_inner=tokenizer), 258)


def matchers(**form):
    writer = GrammarWriter(compiler().special_id)
    grammar = writer.finish(writer.output(StructuredOutputsParams(**form)))
    return compiler().matchers(grammar, frozenset([STOP]))


def allowed(matcher, drafts=()):
    bits = int.from_bytes(matcher.mask(drafts, None).bits, "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def accepts(new_matcher, text):
    """`text` may also be a list of tokens."""
    matcher = new_matcher()
    for token in text.encode() if isinstance(text, str) else text:
        if token not in allowed(matcher):
            return False
        matcher.advance(token)
    return STOP in allowed(matcher)


def walk(new_matcher, seed, most=3000):
    """A random text that ends by itself, or None. It grows ever keener to close what is open."""
    chance = random.Random(seed)
    matcher = new_matcher()
    text = bytearray()
    while len(text) < most:
        options = allowed(matcher)
        if matcher.error:
            raise RuntimeError(matcher.error)
        draw = chance.random()
        if draw < len(text) / 600:
            liked = [token for token in options if token == STOP or token in _CLOSING]
        elif draw < 0.5:
            liked = [token for token in options if token == STOP or token in _STRUCTURE]
        else:
            liked = []
        if not liked and chance.random() < 0.9:
            liked = [token for token in options if token < 127]
        token = chance.choice(liked or options)
        if token == STOP:
            return text.decode()
        text.append(token)
        if matcher.advance(token):
            return text.decode()
    return None
