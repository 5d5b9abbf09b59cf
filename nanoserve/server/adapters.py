"""The adapters that `--lora-modules` names, which a request chooses by its `model`.

They are read once, at the start, and then held. So a request reads no file, and can name no path.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nanoserve.prompts import Adapter, LoRARequest
from nanoserve.server.errors import ApiError
from nanoserve.support.checks import brief

if TYPE_CHECKING:
    from nanoserve.engine import Engine


def check_names(model: str, modules: Sequence[LoRARequest]) -> None:
    names = [module.lora_name for module in modules]
    for name in names:
        if name == model:
            raise ValueError(f"--lora-modules: {name!r} is the model's own name; choose another")
        if names.count(name) > 1:
            raise ValueError(f"--lora-modules: two adapters are named {name!r}")


class ServedModels:
    """The engine's own model, and its adapters by name."""

    def __init__(self, engine: "Engine", model: str, modules: Sequence[LoRARequest]) -> None:
        self.model = model
        self.adapters = {module.lora_name: _open(engine, module) for module in modules}
        # The model may itself be an adapter's folder.
        self._own_adapter = engine.session.inputs.open_adapter(None)

    def choose(self, name: Any) -> str:
        """Check a request's `model`. None stands for the engine's own."""
        if name is None or name == self.model:
            return self.model
        if isinstance(name, str) and name in self.adapters:
            return name
        message = f"the model {brief(name)} is not served here; {self.model!r} is"
        if self.adapters:
            message += f", with the adapters {brief(list(self.adapters))}"
        raise ApiError(404, message, code="model_not_found", param="model")

    def digests(self) -> dict[str, str]:
        """Of every adapter that may answer, by name. The model's own has the empty name."""
        every = {"": self._own_adapter, **self.adapters}
        return {name: adapter.digest for name, adapter in every.items() if adapter}


def _open(engine: "Engine", module: LoRARequest) -> Adapter:
    try:
        adapter = engine.session.inputs.open_adapter(module)
    except (ValueError, OSError) as error:
        raise ValueError(f"--lora-modules {module.lora_name}: {error}") from None
    assert adapter
    return adapter
