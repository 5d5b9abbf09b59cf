"""A checkpoint's weights, with some replaced by tensors that a trainer has handed over."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from nanoserve.families.llama import Llama
from nanoserve.families.variants import layer_weights
from nanoserve.loading.checkpoint import FLOATS, find_name
from nanoserve.model.formats import Affine, Matrix
from nanoserve.model.weights import ExpertWeights, Weights
from nanoserve.support.checks import brief

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def host_copies(named_tensors: NamedTensors) -> dict[str, Tensor]:
    """The trainer will go on changing its own, and a later update may need these again."""
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable):
        raise TypeError(f"named_tensors must be pairs of a name and a tensor, not {brief(pairs)}")
    copies = {}
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(f"named_tensors must be pairs of a name and a tensor: {brief(pair)}")
        name, tensor = pair
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS.values():
            raise TypeError(f"{name} must be a tensor of bfloat16, float16 or float32")
        if name in copies:
            raise ValueError(f"{name} is given twice")
        copies[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if tensor.numel() and not all(end.isfinite() for end in copies[name].aminmax()):
            raise ValueError(f"{name} has weights that are not finite")
    return copies


class UpdatedWeights(Weights):
    """Making one checks the new tensors, by reading the whole model as the family would."""

    def __init__(self, current: Weights, family: Llama, given: Mapping[str, Tensor]) -> None:
        earlier = current if isinstance(current, UpdatedWeights) else None
        self._stored: Weights = earlier._stored if earlier else current
        self.stored_dtype = current.stored_dtype
        self.dtype = current.dtype
        self._unread = {renamed: name for name in given if (renamed := family.rename(name))}
        self._tensors: dict[str, Tensor] = dict(earlier._tensors) if earlier else {}
        self._hidden: set[str] = set(earlier._hidden) if earlier else set()
        for renamed, name in self._unread.items():
            self._tensors.pop(find_name(renamed, self._tensors) or renamed, None)
            self._tensors[renamed] = given[name]
        for renamed, name in self._unread.items():
            layer, _, part = renamed.rpartition(".experts.")
            other = {"gate_up_proj": "down_proj", "down_proj": "gate_up_proj"}.get(part)
            if other and not (
                self._find(pair := f"{layer}.experts.{other}") or pair in self._stored
            ):
                raise ValueError(f"{name} can be updated only together with its {other}")
        _read_all(family, self)
        if self._unread:
            raise ValueError(
                f"the model has no weight called {min(self._unread.values())}; "
                "use the names of transformers' named_parameters(), without peft's wrapper"
            )

    def __contains__(self, name: str) -> bool:
        # transformers stacks a layer's experts, even if the checkpoint has tensors for each.
        layer, is_expert, _ = name.partition(".experts.")
        if name in self._hidden or (is_expert and self._find(f"{layer}.experts.gate_up_proj")):
            return False
        return bool(self._find(name)) or name in self._stored

    def _find(self, name: str) -> str | None:
        return find_name(name, self._tensors)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if (found := self._find(name)) is None:
            return self._stored.tensor(name, *shape)
        tensor = self._tensors[found]
        given_as = self._unread.pop(found, found)
        if tensor.shape != shape:
            raise ValueError(
                f"{given_as} has shape {list(tensor.shape)}, and must be {list(shape)}"
            )
        device = getattr(self._stored, "device", None)  # random weights start on a GPU
        return tensor.to(device, self.dtype or tensor.dtype)

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        return None if self._find(name) else self._stored.packed(name, outputs, inputs)

    def embedding_and_head(self, name: str, *shape: int, tied: bool) -> tuple[Affine, Affine]:
        """If they are tied and only one is new, any old copy of the other no longer counts."""
        both = {f"{name}.weight", "lm_head.weight"}
        if tied and (new := {each for each in both if self._find(each) in self._unread}):
            self._hidden = both - new
        return super().embedding_and_head(name, *shape, tied=tied)


def _read_all(family: Llama, weights: Weights) -> None:
    family.outer(weights)
    for index in range(len(family.config.layers)):
        mlp = layer_weights(family, weights, index).mlp
        if isinstance(mlp, ExpertWeights):
            for _ in mlp.experts:  # each is read when its turn comes
                pass
