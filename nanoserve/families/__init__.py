"""Model families, one to a file, and the names that a family of your own needs (docs/models.md)."""

from nanoserve.families.llama import Llama
from nanoserve.families.registry import register_family
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.model.weights import AttentionWeights, MlpWeights, OuterWeights, Weights

__all__ = [
    "Affine",
    "AttentionWeights",
    "Llama",
    "MlpWeights",
    "ModelConfig",
    "Norm",
    "OuterWeights",
    "Settings",
    "Weights",
    "register_family",
]
