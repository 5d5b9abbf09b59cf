"""BERT and RoBERTa: encoders, whose tokens see each other in both directions.

They norm after each residual addition. Here that norm counts as the start of the next half of a
layer (see `model/encoder.py`), so the embedding's norm is the first layer's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from nanoserve.families.llama import Llama
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.model.rope import NO_ROPE, Rope
from nanoserve.model.weights import AttentionWeights, MlpWeights, OuterWeights, Weights
from nanoserve.support.checks import brief

_CLASSIFIER = "ForSequenceClassification"
_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)  # that end an architecture's name
_AS_LLAMA = (  # the settings that mean what they do there
    *("vocab_size", "hidden_size", "intermediate_size", "dtype", "torch_dtype"),
    *("num_attention_heads", "num_hidden_layers"),
)
_PRETRAINING = ("cls.", "lm_head.")
_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}


class Bert(Llama):
    model_type = "bert"
    defaults = {"max_position_embeddings": 512, "type_vocab_size": 2, "hidden_act": "gelu"}
    prefix = "bert."  # of the tensors of a model that has a head
    classifier_names = ("pooler.dense", "classifier")

    def __init__(self, config_json: Mapping[str, Any]) -> None:
        stated = config_json.get("architectures") or ["Model"]
        architecture = str(stated[0] if isinstance(stated, list) else stated)
        if not architecture.endswith(_HEADS) or "auto_map" in config_json:
            raise ValueError(
                f"the architecture {brief(architecture)} is not supported; an encoder must be a "
                f"plain model or one {_CLASSIFIER}, with no code of its own"
            )
        self.classifies = architecture.endswith(_CLASSIFIER)
        super().__init__(config_json)

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("position_embedding_type", "absolute")
        settings.require("is_decoder", False)
        settings.require("add_cross_attention", False)
        config = super().read_config(Settings({name: settings.get(name) for name in _AS_LLAMA}))
        is_exact = settings["hidden_act"] == "gelu"
        self.token_types = settings.size("type_vocab_size")
        return replace(
            config,
            layers=tuple(replace(spec, causal=False) for spec in config.layers),
            max_length=settings.size("max_position_embeddings") - self.first_position(settings),
            norm_eps=settings.number("layer_norm_eps", 1e-12),
            activation="gelu" if is_exact else settings.activation("hidden_act"),
            gated=False,
            tied_head=True,
        )

    def first_position(self, settings: Settings) -> int:
        """The row of the first token, in the table of positions."""
        return 0

    def rope(self, settings: Settings, head_size: int) -> Rope:
        return NO_ROPE

    def rename(self, stored_name: str) -> str | None:
        name = stored_name.removeprefix(self.prefix)
        is_idle_pooler = name.startswith("pooler.") and not self.classifies
        if is_idle_pooler or name.startswith(_PRETRAINING) or name.endswith("_ids"):
            return None
        stem, dot, last = name.rpartition(".")
        return stem + _OLD_NAMES.get(dot + last, dot + last)

    def norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        bias = weights.tensor(f"{name}.LayerNorm.bias", self.config.hidden_size)
        return replace(super().norm(weights, f"{name}.LayerNorm"), bias=bias)

    def outer(self, weights: Weights) -> OuterWeights:
        """The table of positions has a copy for each token type, with that type's vector added."""
        hidden = self.config.hidden_size
        if self.classifies:  # `update_weights` takes only the names that a family reads
            self.classifier(weights)
        words = weights.affine("embeddings.word_embeddings", self.config.vocab_size, hidden)
        first = self.first_position(self.settings)
        rows = first + self.config.max_length
        positions = weights.tensor("embeddings.position_embeddings.weight", rows, hidden)[first:]
        types = weights.tensor("embeddings.token_type_embeddings.weight", self.token_types, hidden)
        table = torch.cat([positions.float() + vector for vector in types.float()])
        return OuterWeights(
            embedding=words,
            positions=Affine(table.to(weights.dtype or table.dtype)),
            norm=self._norm_before(weights, len(self.config.layers)),
            head=words,  # which only a warm-up uses
        )

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        name = f"encoder.layer.{index}.attention"
        size = self.config.hidden_size
        parts = (f"{name}.self.{part}" for part in ("query", "key", "value"))
        q, k, v = (weights.affine(part, size, size, bias=True) for part in parts)
        return AttentionWeights(
            norm=self._norm_before(weights, index),
            qkv=q.stack(k, v),
            out=weights.affine(f"{name}.output.dense", size, size, bias=True),
        )

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        name = f"encoder.layer.{index}"
        hidden = self.config.hidden_size
        inner = self.config.mlp_size
        return MlpWeights(
            norm=self.norm(weights, f"{name}.attention.output"),
            up=weights.affine(f"{name}.intermediate.dense", inner, hidden, bias=True),
            down=weights.affine(f"{name}.output.dense", hidden, inner, bias=True),
        )

    def classifier(self, weights: Weights) -> tuple[Affine, Affine]:
        """The labels' logits are second(tanh(first(the first token's hidden state)))."""
        hidden = self.config.hidden_size
        labels = len(self.settings.get("id2label", ())) or self.settings.size("num_labels", 2)
        first, second = self.classifier_names
        return (
            weights.affine(first, hidden, hidden, bias=True),
            weights.affine(second, labels, hidden, bias=True),
        )

    def _norm_before(self, weights: Weights, index: int) -> Norm:
        return self.norm(weights, f"encoder.layer.{index - 1}.output" if index else "embeddings")


class Roberta(Bert):
    """XLM-RoBERTa too."""

    model_type = "roberta"
    defaults = {**Bert.defaults, "pad_token_id": 1}
    prefix = "roberta."
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def first_position(self, settings: Settings) -> int:
        return settings.size("pad_token_id") + 1

    def rename(self, stored_name: str) -> str | None:
        name = super().rename(stored_name)
        return None if name and name.startswith("pooler.") else name


ENCODERS: dict[str, type[Bert]] = {"bert": Bert, "roberta": Roberta, "xlm-roberta": Roberta}
