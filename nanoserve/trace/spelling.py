"""The text of each token, in a form that a terminal or a page can show as it is."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nanoserve.sampling_params import SamplingParams
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nanoserve.engine import Engine


class Speller:
    def __init__(self, engine: "Engine") -> None:
        try:
            self._tokenizer: Tokenizer | None = engine.get_tokenizer()
        except ValueError:  # the model takes only ids
            self._tokenizer = None

    def __call__(self, token_ids: Iterable[int]) -> list[str]:
        """One piece for each token. A character that spans tokens goes to the last of them."""
        if self._tokenizer is None:
            return [f"<{token}>" for token in token_ids]
        text = Detokenizer(self._tokenizer, (), SamplingParams(skip_special_tokens=False))
        pieces = []
        for token in token_ids:
            text.add(token, may_stop=False)
            pieces.append(_visible(text.pieces.pop()) if text.pieces else f"<{token}>")
        return pieces


def _visible(text: str) -> str:
    """Replace control characters, line ends and text-direction marks with escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
