"""Llama 1 to 3.x: how its config.json reads and what its tensors are called.

Every other family is a subclass that states its difference. `model/decoder.py` runs them all.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from nanoserve.model.config import AttentionSpec, ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.model.rope import Rope, read_rope
from nanoserve.model.weights import AttentionWeights, MlpWeights, OuterWeights, Weights


class Llama:
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    model_type: ClassVar[str] = "llama"
    activation_key: ClassVar[str] = "hidden_act"
    defaults: ClassVar[Mapping[str, Any]] = {}  # for keys that config.json leaves out
    ignored: ClassVar[tuple[str, ...]] = ()  # keys of Llama's that mean nothing to this family

    def __init__(self, config_json: Mapping[str, Any]) -> None:
        self.settings = Settings({**self.defaults, **config_json, **dict.fromkeys(self.ignored)})
        self.config = self.read_config(self.settings)

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("is_causal", True)
        hidden = settings.size("hidden_size")
        heads = settings.size("num_attention_heads")
        kv_heads = settings.size("num_key_value_heads", heads)
        size = settings.size("head_dim", hidden // heads)
        if heads % kv_heads:
            raise ValueError(f"num_key_value_heads={kv_heads} does not divide the {heads} heads")
        layers = settings.size("num_hidden_layers", most=10_000)
        if len(windows := self.windows(settings, layers)) != layers:
            raise ValueError(f"there are {len(windows)} windows for {layers} layers")
        rope = self.rope(settings, size)
        return ModelConfig(
            vocab_size=settings.size("vocab_size"),
            hidden_size=hidden,
            mlp_size=settings.size("intermediate_size"),
            layers=tuple(AttentionSpec(heads, kv_heads, size, size**-0.5, w) for w in windows),
            ropes=(rope,) * len(windows),
            max_length=max(settings.size("max_position_embeddings", 2048), rope.reach),
            norm_eps=settings.number("rms_norm_eps", 1e-6),
            activation=settings.activation(self.activation_key, "silu"),
            tied_head=settings.flag("tie_word_embeddings"),
            dtype=str(settings.get("dtype", settings.get("torch_dtype"))),
        )

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        """Each layer's sliding window."""
        return [None] * layers

    def rope(self, settings: Settings, head_size: int) -> Rope:
        settings.require("rope_interleaved", False)
        return read_rope(settings, head_size)

    def rename(self, stored_name: str) -> str | None:
        """This class's name for a tensor of the checkpoint; None if it is not needed."""
        return None if stored_name.endswith("inv_freq") else stored_name

    def norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        return Norm(
            weights.tensor(f"{name}.weight", size or self.config.hidden_size), self.config.norm_eps
        )

    def outer(self, weights: Weights) -> OuterWeights:
        embedding, head = self.vocabulary(weights, "model.embed_tokens")
        return OuterWeights(embedding=embedding, norm=self.norm(weights, "model.norm"), head=head)

    def vocabulary(self, weights: Weights, embedding_name: str) -> tuple[Affine, Affine]:
        shape = self.config.vocab_size, self.config.hidden_size
        return weights.embedding_and_head(embedding_name, *shape, tied=self.config.tied_head)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        name = f"model.layers.{index}"
        spec = self.config.layers[index]
        hidden = self.config.hidden_size
        bias = self.settings.flag("attention_bias")
        inner = spec.heads * spec.head_size
        return AttentionWeights(
            norm=self.norm(weights, f"{name}.input_layernorm"),
            qkv=self.qkv(weights, f"{name}.self_attn", spec, bias=bias),
            out=weights.affine(f"{name}.self_attn.o_proj", hidden, inner, bias=bias),
        )

    def qkv(self, weights: Weights, name: str, spec: AttentionSpec, *, bias: bool) -> Affine:
        heads = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        hidden = self.config.hidden_size
        sizes = {f"{name}.{part}_proj": count * spec.head_size for part, count in heads.items()}
        q, k, v = (weights.affine(part, size, hidden, bias=bias) for part, size in sizes.items())
        return q.stack(k, v)

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        name = f"model.layers.{index}"
        hidden = self.config.hidden_size
        inner = self.config.mlp_size
        bias = self.settings.flag("mlp_bias")
        return MlpWeights(
            norm=self.norm(weights, f"{name}.post_attention_layernorm"),
            gate=weights.affine(f"{name}.mlp.gate_proj", inner, hidden, bias=bias),
            up=weights.affine(f"{name}.mlp.up_proj", inner, hidden, bias=bias),
            down=weights.affine(f"{name}.mlp.down_proj", hidden, inner, bias=bias),
        )
