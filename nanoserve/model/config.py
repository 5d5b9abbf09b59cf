"""The numbers that shape a model, and a checked way of reading them from config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from nanoserve.model.ops import Activation
from nanoserve.model.rope import Rope
from nanoserve.support import checks

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """One layer's attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a token sees itself and the `window` - 1 before it
    alibi_slopes: tuple[float, ...] = ()  # for each head: score -= slope * distance
    soft_cap: float | None = None  # scores become soft_cap * tanh(score / soft_cap)
    sinks: int = 0  # the first slots, which a token sees beside its window
    group: int = 0  # its layer group: which of a request's block tables it uses
    learned_sinks: bool = False  # each head has a score that joins its softmax, and has no value
    kv_from: int | None = None  # an earlier layer, whose KV it reads in place of its own
    # If this is set, the layer keeps a state and no KV: `heads` and `head_size` describe its
    # values, and `kv_heads` and this its keys. See families/recurrent/state.py.
    state_key_size: int = 0
    block_size: int = 0  # stated only if its blocks are padded, so that their size does not tell
    causal: bool = True  # if not, a token also sees later ones, so a chunk must be a whole prompt

    @property
    def is_recurrent(self) -> bool:
        return self.state_key_size > 0


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    """A mixture of experts: for each token, a router chooses `active` of `count` small MLPs."""

    count: int
    active: int
    size: int  # the width of each
    renormalize: bool  # whether the chosen ones' weights add up to 1, or those of all
    layers: frozenset[int]  # that have experts
    beside_mlp: bool = False  # those layers have the dense MLP too

    def __post_init__(self) -> None:
        checks.integer("the number of experts for each token", self.active, 1, self.count)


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
    experts: ExpertSpec | None = None
    other_parameters: int = 0  # in matrices that the sizes above do not imply

    def __post_init__(self) -> None:
        checks.one_of("activation", self.activation, get_args(Activation))
        for spec in self.layers:
            checks.integer("a layer's window", 1 if spec.window is None else spec.window, 1)

    @property
    def is_recurrent(self) -> bool:
        return any(spec.is_recurrent for spec in self.layers)

    @property
    def is_encoder(self) -> bool:
        return not self.layers[0].causal

    @property
    def num_parameters(self) -> int:
        """Of the matrices, which are nearly all."""
        return self._count(self.experts.count if self.experts else 0) + self.other_parameters

    @property
    def active_parameters(self) -> int:
        """Those that one token is multiplied by, and the embedding."""
        return self._count(self.experts.active if self.experts else 0)

    def _count(self, experts: int) -> int:
        widths = self.mlp_size * len(self.layers)
        sparse = self.experts
        if sparse:
            replaced = 0 if sparse.beside_mlp else self.mlp_size
            widths += len(sparse.layers) * (experts * sparse.size - replaced)
        rows = self.vocab_size * (1 if self.tied_head else 2)
        rows += widths * (3 if self.gated else 2)
        for spec in self.layers:
            rows += (3 if spec.is_recurrent else 2) * spec.heads * spec.head_size
            if spec.kv_from is None:
                rows += 2 * spec.kv_heads * (spec.state_key_size or spec.head_size)
        return self.hidden_size * rows

    @property
    def attention_extras(self) -> str | None:
        """What it has that only the back ends' own attention can compute."""
        found = {
            "recurrent layers": self.is_recurrent,
            "attention in both directions": self.is_encoder,
            "learned sinks": any(spec.learned_sinks for spec in self.layers),
            "shared KV": any(spec.kv_from is not None for spec in self.layers),
            "KV of several shapes": len({(s.kv_heads, s.head_size) for s in self.layers}) > 1,
        }
        return next(filter(found.get, found), None)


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
