"""An encoder's layer. It has the parts of a decoder's, but adds each half to the normed input."""

from dataclasses import dataclass

from torch import Tensor

from nanoserve.model.decoder import Mlp, SelfAttention
from nanoserve.model.ops import Batch, TokenOp


@dataclass(frozen=True, kw_only=True)
class EncoderLayer:
    attention_norm: TokenOp
    attention: SelfAttention
    mlp_norm: TokenOp
    mlp: Mlp
    rotary_index: int
    end: None = None

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, cache: Tensor) -> Tensor:
        x = self.attention_norm(x)
        x = self.attention(x, batch, cos_sin, cache, residual=x)
        x = self.mlp_norm(x)
        return self.mlp(x, residual=x)
