"""KV policies: lossy ways to make long contexts cheaper. docs/kv-policies.md describes them."""

from nanoserve.policies.a_shape import AShape, TriShape
from nanoserve.policies.base import (
    DecodeEvictor,
    DecodeReader,
    Evictor,
    LayerSize,
    Observer,
    Page,
    PageReader,
    Policy,
    PrefillReader,
    View,
)
from nanoserve.policies.blend import Blend
from nanoserve.policies.h2o import H2O
from nanoserve.policies.inf_llm import InfLLM
from nanoserve.policies.kivi import Kivi
from nanoserve.policies.minference import MInference
from nanoserve.policies.pyramidkv import PyramidKV
from nanoserve.policies.quest import Quest
from nanoserve.policies.retr_attn import RetrAttn
from nanoserve.policies.shadowkv import ShadowKV
from nanoserve.policies.snapkv import SnapKV
from nanoserve.policies.streamingllm import StreamingLLM

__all__ = [
    "H2O",
    "AShape",
    "Blend",
    "DecodeEvictor",
    "DecodeReader",
    "Evictor",
    "InfLLM",
    "Kivi",
    "LayerSize",
    "MInference",
    "Observer",
    "Page",
    "PageReader",
    "Policy",
    "PrefillReader",
    "PyramidKV",
    "Quest",
    "RetrAttn",
    "ShadowKV",
    "SnapKV",
    "StreamingLLM",
    "TriShape",
    "View",
]
