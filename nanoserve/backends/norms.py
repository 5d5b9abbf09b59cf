"""Norms in plain PyTorch, computed in float32."""

import torch.nn.functional as F
from torch import Tensor

from nanoserve.model.ops import Norm


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    wide = x.float()
    weight = norm.weight.float()
    if norm.bias is None:
        return F.rms_norm(wide, weight.shape, weight, norm.eps).to(x.dtype)
    return F.layer_norm(wide, weight.shape, weight, norm.bias.float(), norm.eps).to(x.dtype)
