"""GPT-2: learned positions, layer norms, biases, no gate, and matrices stored transposed."""

from dataclasses import replace

from nanoserve.families.llama import Llama
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.model.rope import NO_ROPE, Rope
from nanoserve.model.weights import AttentionWeights, MlpWeights, OuterWeights, Weights


class EarlyDecoder(Llama):
    """What GPT-2 and BLOOM share."""

    def read_config(self, settings: Settings) -> ModelConfig:
        shared = ("vocab_size", "hidden_size", "max_position_embeddings", "dtype", "torch_dtype")
        as_llama = {name: settings.get(name) for name in shared}
        as_llama["intermediate_size"] = settings.size("n_inner", 4 * settings.size("hidden_size"))
        as_llama["num_attention_heads"] = settings.get("num_attention_heads") or settings["n_head"]
        as_llama["num_hidden_layers"] = settings.get("num_hidden_layers") or settings["n_layer"]
        return replace(
            super().read_config(Settings(as_llama)),
            norm_eps=settings.number("layer_norm_epsilon", 1e-5),
            gated=False,
            tied_head=settings.flag("tie_word_embeddings", True),
        )

    def rope(self, settings: Settings, head_size: int) -> Rope:
        return NO_ROPE

    def rename(self, stored_name: str) -> str | None:
        is_mask = stored_name.endswith((".attn.bias", ".attn.masked_bias"))
        return None if is_mask else stored_name.removeprefix("transformer.")

    def norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        bias = weights.tensor(f"{name}.bias", self.config.hidden_size)
        return replace(super().norm(weights, name), bias=bias)


class Gpt2(EarlyDecoder):
    architectures = ("GPT2LMHeadModel",)
    model_type = "gpt2"
    defaults = {
        "vocab_size": 50_257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "activation_function": "gelu_new",
    }

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("add_cross_attention", False)
        sizes = {
            "hidden_size": settings["n_embd"],
            "max_position_embeddings": settings["n_positions"],
        }
        config = super().read_config(Settings({**sizes, **settings}))
        scale = config.layers[0].scale if settings.flag("scale_attn_weights", True) else 1.0
        by_depth = settings.flag("scale_attn_by_inverse_layer_idx")
        layers = tuple(
            replace(spec, scale=scale / depth if by_depth else scale)
            for depth, spec in enumerate(config.layers, 1)
        )
        return replace(config, layers=layers, activation=settings.activation("activation_function"))

    def outer(self, weights: Weights) -> OuterWeights:
        embedding, head = self.vocabulary(weights, "wte")
        positions = weights.affine("wpe", self.config.max_length, self.config.hidden_size)
        return OuterWeights(
            embedding=embedding, positions=positions, norm=self.norm(weights, "ln_f"), head=head
        )

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        hidden = self.config.hidden_size
        return AttentionWeights(
            norm=self.norm(weights, f"h.{index}.ln_1"),
            qkv=_transposed(weights, f"h.{index}.attn.c_attn", 3 * hidden, hidden),
            out=_transposed(weights, f"h.{index}.attn.c_proj", hidden, hidden),
        )

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        hidden = self.config.hidden_size
        inner = self.config.mlp_size
        return MlpWeights(
            norm=self.norm(weights, f"h.{index}.ln_2"),
            up=_transposed(weights, f"h.{index}.mlp.c_fc", inner, hidden),
            down=_transposed(weights, f"h.{index}.mlp.c_proj", hidden, inner),
        )


def _transposed(weights: Weights, name: str, outputs: int, inputs: int) -> Affine:
    packed = weights.packed(f"{name}.weight", outputs, inputs)
    weight = packed or weights.tensor(f"{name}.weight", inputs, outputs).T.contiguous()
    return Affine(weight, weights.tensor(f"{name}.bias", outputs))
