"""A GGUF file's tensors, under transformers' names and with the converter's changes undone."""

import re
from typing import Any

import torch
from torch import Tensor

from nanoserve.backends.formats import Matrix
from nanoserve.models.weights import Weights
from nanoserve.quantized.codes import in_pieces
from nanoserve.quantized.gguf.header import Header, StoredTensor
from nanoserve.quantized.matrix import QuantizedMatrix
from nanoserve.support.checks import brief
from nanoserve.support.log import logger

# For each of GGUF's names, those that the families use.
_NAMES = {
    "token_embd": ["embed_tokens", "wte", "word_embeddings"],
    "token_embd_norm": ["word_embeddings_layernorm"],
    "position_embd": ["wpe"],
    "output_norm": ["norm", "ln_f"],
    "output": ["lm_head"],
    "attn_norm": ["input_layernorm", "ln_1"],
    **{f"attn_{part}": [f"self_attn.{part}_proj"] for part in "qkv"},
    **{f"attn_{part}_norm": [f"self_attn.{part}_norm"] for part in "qk"},
    "attn_qkv": ["self_attn.qkv_proj", "attn.c_attn", "self_attention.query_key_value"],
    "attn_output": ["self_attn.o_proj", "attn.c_proj", "self_attention.dense"],
    "ffn_norm": ["post_attention_layernorm", "pre_feedforward_layernorm", "ln_2"],
    "ffn_gate": ["mlp.gate_proj"],
    "ffn_up": ["mlp.up_proj", "mlp.gate_up_proj", "mlp.c_fc", "mlp.dense_h_to_4h"],
    "ffn_down": ["mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"],
    "post_ffw_norm": ["post_feedforward_layernorm"],
}
_STORED_AS = {name: stored for stored, names in _NAMES.items() for name in names}
_NAME = re.compile(r"(?:model\.)?(?:(?:layers|h)\.(\d+)\.)?(.*)\.(\w+)")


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
    def __init__(self, source: str, header: Header, config: dict[str, Any]) -> None:
        self._source, self._tensors, self._config = source, header.tensors, config
        self._architecture = header.metadata["general.architecture"]
        self._unread = {name for name in header.tensors if not name.startswith("rope_")}
        self.stored_dtype = getattr(torch, config["dtype"])

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def warn_of_unread(self) -> None:
        """Only its tensors show which parts a layer has, so skipping one changes the answer."""
        if any(name.startswith("blk.") for name in self._unread):
            names = brief(sorted(self._unread))
            raise ValueError(f"{self._source} has tensors that its family has no use for: {names}")
        if self._unread:
            logger.warning(f"{self._source} has unused tensors: {brief(sorted(self._unread))}")

    def tensor(self, name: str, *shape: int) -> Tensor:
        transposed = self._architecture == "gpt2" and ".c_" in name and len(shape) == 2
        stored_name, stored = self._find(name, shape[::-1] if transposed else shape)
        tensor = read_floats(stored)
        if (rows := self._original_rows(stored_name, len(tensor))) is not None:
            tensor = tensor[rows]
        if self._architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor - 1
        return (tensor.T if transposed else tensor).to(self.dtype or tensor.dtype)

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        stored_name, stored = self._find(name, (outputs, inputs))
        if stored.type.dtype:
            return None
        codes = in_pieces(
            outputs, inputs, lambda rows: stored.type.decode(_read_bytes(stored, rows))
        )
        matrix = QuantizedMatrix((codes,), inputs, self.dtype or torch.float32)
        rows = self._original_rows(stored_name, outputs)
        return matrix if rows is None else matrix.take_outputs(rows)

    def _stored_name(self, name: str) -> str:
        if (match := _NAME.fullmatch(name)) is None:
            return name
        layer, part, kind = match.groups()
        if self._architecture.startswith("gemma") and part == "post_attention_layernorm":
            part = "post_attention_norm"
        return f"{'' if layer is None else f'blk.{layer}.'}{_STORED_AS.get(part, part)}.{kind}"

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[str, StoredTensor]:
        stored_name = self._stored_name(name)
        if (stored := self._tensors.get(stored_name)) is None:
            raise ValueError(f"{self._source} lacks the tensor {stored_name}")
        if stored.shape != shape:
            raise ValueError(
                f"{stored_name} in {self._source} has shape {list(stored.shape)}, "
                f"but the file's metadata implies {list(shape)}"
            )
        self._unread.discard(stored_name)
        return stored_name, stored

    def _original_rows(self, stored_name: str, count: int) -> Tensor | None:
        """Which stored row each of the original's is, if the converter moved them."""
        rows, size = torch.arange(count), self._config["head_dim"]
        if self._architecture == "llama" and re.search(r"\.attn_[qk]\.", stored_name):
            return rows.view(-1, size // 2, 2).mT.flatten()  # it made RoPE's pairs neighbours
        if self._architecture == "bloom" and ".attn_qkv." in stored_name:
            return rows.view(3, -1, size).transpose(0, 1).flatten()  # it sorted q, k and v apart
        return None
