"""What a family inherits beside its relative, if its layers have parts that Llama's lack."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nanoserve.families.llama import Llama
from nanoserve.model.config import ExpertSpec, ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.weights import (
    AttentionWeights,
    Expert,
    ExpertWeights,
    LayerEnd,
    MlpWeights,
    RecurrentWeights,
    Weights,
)
from nanoserve.support.checks import brief


class HasRecurrence(Llama, ABC):
    @abstractmethod
    def recurrence(self, weights: Weights, index: int) -> RecurrentWeights:
        """Is called in place of `attention`, for a layer that has a `state_key_size`."""


class HasLayerEnds(Llama, ABC):
    @abstractmethod
    def layer_end(self, weights: Weights, index: int) -> LayerEnd: ...


class HasExperts(Llama):
    """The keys and names are those that most families use. The others rename theirs."""

    def read_config(self, settings: Settings) -> ModelConfig:
        config = super().read_config(settings)
        return replace(config, experts=self.expert_spec(settings, len(config.layers)))

    def expert_spec(self, settings: Settings, layers: int) -> ExpertSpec | None:
        count = "num_experts" if "num_experts" in settings else "num_local_experts"
        return ExpertSpec(
            count=settings.size(count, most=4096),
            active=settings.size("num_experts_per_tok"),
            size=settings.size("moe_intermediate_size", settings.get("intermediate_size")),
            renormalize=settings.flag("norm_topk_prob", True),
            layers=frozenset(range(layers)),
        )

    def experts(self, weights: Weights, index: int) -> ExpertWeights:
        """Is called in place of `mlp`, for a layer that has experts."""
        name = f"model.layers.{index}"
        return ExpertWeights(
            norm=self.norm(weights, f"{name}.post_attention_layernorm"),
            router=self.router(weights, f"{name}.mlp.gate"),
            experts=self.each_expert(weights, f"{name}.mlp.experts"),
        )

    def router(self, weights: Weights, name: str, *, bias: bool = False) -> Affine:
        assert self.config.experts
        return weights.affine(name, self.config.experts.count, self.config.hidden_size, bias=bias)

    def each_expert(self, weights: Weights, name: str, *, bias: bool = False) -> Iterator[Expert]:
        """A checkpoint has tensors for each expert, or two in which all are stacked."""
        spec = self.config.experts
        hidden = self.config.hidden_size
        assert spec
        if f"{name}.0.gate_proj.weight" not in weights:
            yield from self.stacked_experts(weights, name, spec)
            return
        shapes = {
            "gate": (spec.size, hidden),
            "up": (spec.size, hidden),
            "down": (hidden, spec.size),
        }
        for e in range(spec.count):
            yield Expert(
                *(weights.affine(f"{name}.{e}.{k}_proj", *s, bias=bias) for k, s in shapes.items())
            )

    def stacked_experts(self, weights: Weights, name: str, spec: ExpertSpec) -> Iterator[Expert]:
        hidden = self.config.hidden_size
        gates_and_ups = weights.tensor(f"{name}.gate_up_proj", spec.count, 2 * spec.size, hidden)
        downs = weights.tensor(f"{name}.down_proj", spec.count, hidden, spec.size)
        for both, down in zip(gates_and_ups, downs, strict=True):
            yield Expert(Affine(both[: spec.size]), Affine(both[spec.size :]), Affine(down))


class LayerWeights(NamedTuple):
    mixer: AttentionWeights | RecurrentWeights
    mlp: MlpWeights | ExpertWeights
    end: LayerEnd | None


def layer_weights(family: Llama, weights: Weights, index: int) -> LayerWeights:
    config = family.config
    mixer: AttentionWeights | RecurrentWeights
    if isinstance(family, HasRecurrence) and config.layers[index].is_recurrent:
        mixer = family.recurrence(weights, index)
    else:
        mixer = family.attention(weights, index)
    mlp: MlpWeights | ExpertWeights
    if isinstance(family, HasExperts) and config.experts and index in config.experts.layers:
        mlp = family.experts(weights, index)
    else:
        mlp = family.mlp(weights, index)
    end = family.layer_end(weights, index) if isinstance(family, HasLayerEnds) else None
    return LayerWeights(mixer, mlp, end)


def text_config(config_json: Mapping[str, Any], *types: str) -> dict[str, Any]:
    """The settings of a multimodal checkpoint's text model. Either level may tie its head."""
    inner = config_json.get("text_config") or {}
    if (kind := inner.get("model_type")) and str(kind).removesuffix("_text") not in types:
        raise ValueError(f"text_config has the model_type {brief(kind)}, which is not supported")
    merged = {**config_json, **inner}
    return merged | (
        {"tie_word_embeddings": True} if config_json.get("tie_word_embeddings") else {}
    )


def text_tensor(stored_name: str) -> str | None:
    """The text model's name for a tensor of a multimodal checkpoint, or None for any other."""
    first = stored_name.removeprefix("model.").partition(".")[0]
    others = (
        "visual",
        "vision_tower",
        "vision_embedder",
        "audio_tower",
        "embed_vision",
        "embed_audio",
        "multi_modal_projector",
        "mtp",
    )
    return None if first in others else stored_name.replace("language_model.", "", 1)
