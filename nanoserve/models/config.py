"""The numbers that shape a model, and a checked way of reading them from config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nanoserve.backends.base import SIGMOID_FORMS, Activation
from nanoserve.config import AttentionSpec
from nanoserve.models.rope import Rope
from nanoserve.support import checks

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: tuple[AttentionSpec, ...]
    ropes: tuple[Rope, ...]  # one for each layer; layers may share an object
    max_length: int
    default_length: int | None = None  # if less than `max_length`
    norm_eps: float
    activation: Activation
    gated: bool = True
    tied_head: bool
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    dtype: str  # what the config says that the weights are stored as
    overflows_float16: bool = False  # its activations need bfloat16's range

    def __post_init__(self) -> None:
        checks.one_of("activation", self.activation, SIGMOID_FORMS)
        if len({(spec.kv_heads, spec.head_size) for spec in self.layers}) != 1:
            raise ValueError("all layers must have the same KV heads and head size")
        for spec in self.layers:
            checks.integer("a layer's window", 1 if spec.window is None else spec.window, 1)

    @property
    def num_parameters(self) -> int:
        """Of the matrices, which are nearly all."""
        attention = sum(2 * (s.heads + s.kv_heads) * s.head_size for s in self.layers)
        mlp = (2 + self.gated) * self.mlp_size * len(self.layers)
        return self.hidden_size * (self.vocab_size * (2 - self.tied_head) + attention + mlp)


class Settings(dict[str, Any]):
    """config.json's entries. Null counts as absent, and each reader names the key that is wrong."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in entries.items() if value is not None})

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"{name} is missing")

    def _or(self, name: str, default: Any) -> Any:
        return self[name] if default is None else self.get(name, default)

    def size(self, name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        return checks.integer(name, self._or(name, default), 1, most)

    def number(self, name: str, default: float | None = None) -> float:
        return checks.number(name, self._or(name, default), 1e-30)

    def flag(self, name: str, default: bool = False) -> bool:
        return checks.flag(name, self.get(name, default))

    def activation(self, name: str, default: str | None = None) -> Activation:
        return ACTIVATIONS[checks.one_of(name, self._or(name, default), ACTIVATIONS)]

    def require(self, name: str, supported: Any) -> None:
        """For a setting whose other values would change the maths."""
        if self.get(name, supported) != supported:
            given = checks.brief(self[name])
            raise ValueError(f"{name}={given} is not supported, only {supported!r}")
