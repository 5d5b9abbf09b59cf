"""A GGUF file's tensors, under transformers' names and with the converter's changes undone."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanoserve.features.quantized.codes import in_pieces
from nanoserve.features.quantized.gguf.header import Header, StoredTensor
from nanoserve.features.quantized.gguf.names import MERGED, stored_as
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.loading.files import Unchanged
from nanoserve.model.formats import Affine, Matrix
from nanoserve.model.weights import Weights
from nanoserve.support.checks import brief

_PAIRS_MOVED = ("llama", "granite", "granitemoe", "smollm3", "mistral3", "baichuan")
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
_READ_INTO_THE_CONFIG = {  # for each type of RoPE
    "factors": ("rope_freqs.weight",),
    "longrope": ("rope_factors_short.weight", "rope_factors_long.weight"),
}
_BY_VALUE_HEAD = re.compile(r"\.(attn_qkv|attn_gate|ssm_(a|alpha|beta|conv1d|dt))\b")


def _read_bytes(tensor: StoredTensor, rows: slice) -> Tensor:
    """It is not mapped, because the pages of a mapped file would count as our memory."""
    data = torch.empty(rows.stop - rows.start, tensor.row_bytes, dtype=torch.uint8)
    with tensor.path.open("rb") as file:
        file.seek(tensor.start + rows.start * tensor.row_bytes)
        if file.readinto(data.numpy().data) != data.numel():
            raise ValueError(f"{tensor.path} was cut short while it was being read")
    return data


def read_floats(tensor: StoredTensor) -> Tensor:
    data = _read_bytes(tensor, slice(0, tensor.bytes // tensor.row_bytes))
    floats = data.view(tensor.type.dtype) if tensor.type.dtype else tensor.type.decode(data).dense()
    return floats.view(tensor.shape)


class GgufWeights(Weights):
    def __init__(
        self, source: str, header: Header, config: dict[str, Any], unchanged: Unchanged
    ) -> None:
        self._source = source
        self._tensors = header.tensors
        self._config = config
        self._architecture = header.metadata["general.architecture"]
        self._unread = set(filter(self._is_needed, header.tensors))
        self._unchanged = unchanged
        self.stored_dtype = getattr(torch, config["dtype"])

    def __contains__(self, name: str) -> bool:
        return self._holder(stored_as(name, self._architecture)[0])[0] in self._tensors

    def check_all_read(self) -> None:
        """Only its tensors show which parts a layer has, so skipping one changes the answer."""
        for path in {tensor.path for tensor in self._tensors.values()}:
            self._unchanged.check(path)  # the last tensor was read after the last check
        if self._unread:
            names = brief(sorted(self._unread))
            raise ValueError(f"{self._source} has tensors that its family has no use for: {names}")

    def affine(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Affine:
        if not name.endswith(".W_pack"):
            return super().affine(name, outputs, inputs, bias=bias)
        thirds = (name.replace("W_pack", f"{part}_proj") for part in "qkv")  # Baichuan's
        q, k, v = (self.affine(third, outputs // 3, inputs) for third in thirds)
        return q.stack(k, v)

    def tensor(self, name: str, *shape: int) -> Tensor:
        transposed = self._architecture == "gpt2" and ".c_" in name and len(shape) == 2
        stored_name, stored = self._find(name, shape[::-1] if transposed else shape)
        tensor = read_floats(stored)
        if (rows := self._original_rows(stored_name, len(tensor))) is not None:
            tensor = tensor[rows]
        if ".ssm_out." in stored_name:
            tensor = tensor[:, self._value_heads(shape[1])]
        if stored_name.endswith(".ssm_a"):
            tensor = (-tensor).log()
        is_norm = name.endswith("norm.weight") and ".ssm_norm." not in stored_name
        if is_norm and self._architecture in _NORMS_PLUS_ONE:
            tensor = tensor - 1
        return (tensor.T if transposed else tensor).to(self.dtype or tensor.dtype)

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        stored_name, stored = self._find(name, (outputs, inputs))
        if stored.type.dtype:
            return None
        codes = in_pieces(
            outputs, inputs, lambda rows: stored.type.decode(_read_bytes(stored, rows))
        )
        order = self._value_heads(inputs).argsort().int() if ".ssm_out." in stored_name else None
        matrix = QuantizedMatrix((codes,), inputs, self.dtype or torch.float32, order)
        rows = self._original_rows(stored_name, outputs)
        return matrix if rows is None else matrix.take_outputs(rows)

    def _is_needed(self, stored_name: str) -> bool:
        """A file may have layers that only draft, and k and v for layers that share KV."""
        if (match := re.match(r"blk\.(\d{1,9})\.(attn_[kv][._])?", stored_name)) is None:
            rope_type = self._config["rope_scaling"]["rope_type"]
            return stored_name not in _READ_INTO_THE_CONFIG.get(rope_type, ())
        layer = int(match[1])
        layers = self._config["num_hidden_layers"]
        if layer >= layers:
            return bool(layer >= layers + self._config.get("mtp_num_hidden_layers", 0))
        return not match[2] or layer < layers - self._config.get("num_kv_shared_layers", 0)

    def _holder(self, stored_name: str) -> tuple[str, int | None]:
        """The tensor that has its rows; and if that is a merged pair, which of the two it is."""
        for merged, pair in MERGED.items():
            for place, part in enumerate(pair):
                holder = stored_name.replace(f".{part}.", f".{merged}.")
                if holder != stored_name and holder in self._tensors:
                    return holder, place
        return stored_name, None

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[str, StoredTensor]:
        """It may be only some rows of a tensor: one expert's, or one of a merged pair."""
        stored_name, expert = stored_as(name, self._architecture)
        holder, place = self._holder(stored_name)
        if (stored := self._tensors.get(holder)) is None:
            raise ValueError(f"{self._source} lacks the tensor {stored_name}")
        whole = shape
        first = 0
        if place is not None:
            rows = 2 * (sum(self._recurrent_sizes()) if "qkv" in holder else shape[0])
            whole = (rows, *shape[1:])
            first = place * (rows - shape[0])
        if expert is not None:
            first += expert * math.prod(whole[:-1])
            whole = (self._config["num_experts"], *whole)
        if _squeezed(stored.shape) != _squeezed(whole):
            raise ValueError(
                f"{holder} in {self._source} has shape {list(stored.shape)}, "
                f"but the file's metadata implies {list(whole)}"
            )
        self._unchanged.check(stored.path)
        self._unread.discard(holder)
        start = stored.start + first * stored.row_bytes
        return stored_name, replace(stored, start=start, shape=shape)

    def _original_rows(self, stored_name: str, count: int) -> Tensor | None:
        """Which stored row each of the original's is, if the converter moved them."""
        rows = torch.arange(count)
        size = self._config["head_dim"]
        if self._architecture in _PAIRS_MOVED and re.search(r"\.attn_[qk]\.", stored_name):
            return rows.view(-1, size // 2, 2).mT.flatten()  # it made RoPE's pairs neighbours
        if self._architecture == "bloom" and ".attn_qkv." in stored_name:
            return rows.view(3, -1, size).transpose(0, 1).flatten()  # it sorted q, k and v apart
        if self._architecture.startswith("qwen35") and _BY_VALUE_HEAD.search(stored_name):
            first = max(count - self._recurrent_sizes()[1], 0)  # q and k come before, unmoved
            return torch.cat([rows[:first], first + self._value_heads(count - first)])
        return None

    def _recurrent_sizes(self) -> tuple[int, int]:
        """Of all keys, and of all values."""
        keys, values = (
            self._config.get(f"linear_num_{x}_heads", 0)
            * self._config.get(f"linear_{x}_head_dim", 0)
            for x in ("key", "value")
        )
        return keys, values

    def _value_heads(self, count: int) -> Tensor:
        """The converter puts each key head's first value head first, then each one's second."""
        keys, values = (self._config[f"linear_num_{x}_heads"] for x in ("key", "value"))
        return torch.arange(count).view(values // keys, keys, -1).transpose(0, 1).flatten()


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools drop dimensions of 1."""
    return *(size for size in shape[:-1] if size != 1), shape[-1]
