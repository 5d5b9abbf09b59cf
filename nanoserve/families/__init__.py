"""Model families, one to a file, and the names that a family of your own needs (docs/models.md)."""

from nanoserve.backends.base import Norm
from nanoserve.backends.formats import Affine
from nanoserve.families.llama import Llama
from nanoserve.families.registry import register_family
from nanoserve.models.config import ModelConfig, Settings
from nanoserve.models.weights import AttentionWeights, MlpWeights, OuterWeights, Weights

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
