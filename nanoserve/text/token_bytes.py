"""The bytes that a token stands for. They may be part of a character, which text cannot show."""

import re
from functools import lru_cache

from nanoserve.text.codec import BROKEN
from nanoserve.text.tokenizer import Tokenizer

# A byte-fallback vocabulary has a token such as <0xE2> for each byte.
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + i): byte for i, byte in enumerate(_UNPRINTABLE)}


@lru_cache(maxsize=2**18)
def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What the token adds in the middle of a text. An id that the tokenizer lacks adds nothing."""
    alone = tokenizer.decode(token)
    if BROKEN in alone:
        spelling = tokenizer.convert_ids_to_tokens(token)
        fallback = _FALLBACK.fullmatch(spelling)
        if fallback:
            return bytes.fromhex(fallback[1])
        if set(spelling) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[letter] for letter in spelling)
    # Decoded alone, a word's leading space is dropped; decoded after itself, it is not.
    return tokenizer.decode([token, token])[len(alone) :].encode()
