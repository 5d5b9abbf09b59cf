"""StreamingLLM: keep the first tokens and the latest ones.

With `rolling=True` it is a sliding window with sinks, from the first token on. Otherwise the prompt
is computed in full, tokens are evicted once, as in SCBench, and the cache then grows again.
"""

from dataclasses import dataclass

from torch import Tensor

from nanoserve.policies.base import Evictor, LayerSize, View
from nanoserve.support import checks


@dataclass(frozen=True, kw_only=True)
class StreamingLLM(Evictor):
    by_kv_head = True

    sinks: int = 128
    window: int = 3968
    rolling: bool = True

    def __post_init__(self) -> None:
        self._require(sinks=0, window=1)
        checks.flag("rolling", self.rolling)

    def keep(self, size: LayerSize) -> int:
        return self.sinks + self.window

    def score(self, view: View) -> Tensor:
        return view.slots.masked_fill(view.slots < self.sinks, view.length)[None]
