"""A model that starts at once: two tiny layers of random weights, and a token for each word.

Its output means nothing. The engine around it is the real one, and so is all that a trace shows.
"""

import json
import logging
import re
import string
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import nanoserve
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.engine import Engine

LABEL = "Stand-in model: a real engine with random weights, so the output is nonsense."
OPTIONS = {
    "device": "cpu",
    "backend": "reference",
    "num_threads": 1,  # with tensors this small, more would only wait for each other
    "block_size": 4,
    "num_blocks": 64,
}


def stand_in(texts: Iterable[str], window: int | None, options: dict[str, Any]) -> "Engine":
    """An engine whose vocabulary has the words of `texts`."""
    tokenizer = _tokenizer(texts)
    config = {
        "model_type": "mistral",
        "sliding_window": window,
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "dtype": "float32",
    }
    with TemporaryDirectory() as folder:

        def worth_saying(record: logging.LogRecord) -> bool:
            """Hide messages about the temporary folder, and about the deliberately tiny pool."""
            return not record.getMessage().startswith((folder, "max_model_len is lowered"))

        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        tokenizer.save(str(Path(folder, "tokenizer.json")))
        logger.addFilter(worth_saying)
        try:
            defaults = {"load_format": "dummy", "use_tqdm_on_load": False}
            return nanoserve.Engine(folder, **defaults | options)
        finally:
            logger.removeFilter(worth_saying)


def _tokenizer(texts: Iterable[str]) -> Tokenizer:
    """A tokenizer with a token for each word of `texts`. Other words become letters or bytes."""
    words = (f"▁{word}" for text in texts for word in re.findall(r"\w+", text))
    letters = string.ascii_letters + string.digits + string.punctuation
    spelling = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters, *(f"▁{c}" for c in letters)]
    # With equal scores, Unigram chooses the split with the fewest tokens.
    vocabulary = dict.fromkeys(["<unk>", "▁", *spelling, *words], -1.0)
    tokenizer = Tokenizer(models.Unigram(list(vocabulary.items()), 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer
