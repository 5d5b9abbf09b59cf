"""Opens quantised safetensors. A layer that the method left alone is read as floats."""

from dataclasses import replace

from torch import Tensor

from nanoserve.features.quantized.safetensors.awq import Awq
from nanoserve.features.quantized.safetensors.compressed_tensors import CompressedTensors
from nanoserve.features.quantized.safetensors.fp8 import Fp8
from nanoserve.features.quantized.safetensors.gptq import Gptq
from nanoserve.features.quantized.safetensors.layer import Method, StoredLayer
from nanoserve.features.quantized.safetensors.mxfp4 import Mxfp4
from nanoserve.features.quantized.safetensors.settings import find_settings, read_settings
from nanoserve.loading.checkpoint import Checkpoint, StoredWeights
from nanoserve.loading.files import ModelFiles
from nanoserve.model.formats import Matrix
from nanoserve.model.weights import Weights
from nanoserve.support import checks

METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}


def open_quantized(checkpoint: Checkpoint, files: ModelFiles) -> Checkpoint:
    if (found := find_settings(checkpoint.config, files)) is None:
        return checkpoint
    place, stated = found
    try:
        settings = read_settings(stated, files)
        name = checks.one_of("quant_method", settings["quant_method"], METHODS)
        method = METHODS[name](settings)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{checkpoint.name} is quantised in a way that is not supported. In {place}: {error}"
        ) from error
    return replace(
        checkpoint,
        open_weights=lambda rename: QuantizedWeights(StoredWeights(files, rename), method),
        quantization=name,
        bytes_per_weight=(method.bits + 0.5) / 8,
    )


class QuantizedWeights(Weights):
    def __init__(self, stored: StoredWeights, method: Method) -> None:
        self._stored = stored
        self._method = method
        self.stored_dtype = stored.stored_dtype
        self.stored_bytes = stored.stored_bytes

    def __contains__(self, name: str) -> bool:
        return name in self._stored or self._is_packed(name)

    def _is_packed(self, name: str) -> bool:
        start = name.removesuffix(".weight") + self._method.separator
        return any(start + marker in self._stored for marker in self._method.markers)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._stored.dtype = self.dtype
        if len(shape) == 2 and (matrix := self.packed(name, *shape)):
            return matrix.dense().to(self.dtype or self.stored_dtype)
        return self._stored.tensor(name, *shape)

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        if not self._is_packed(name):
            return None
        self._stored.dtype = self.dtype
        layer = StoredLayer(
            self._stored, name.removesuffix(".weight"), outputs, inputs, self._method.separator
        )
        try:
            return self._method.read(layer)
        except ValueError as error:
            raise ValueError(f"the layer {layer.name} of {self._stored.source}: {error}") from error

    def check_all_read(self) -> None:
        self._stored.check_all_read()
