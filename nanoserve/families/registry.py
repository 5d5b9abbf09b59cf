"""The known families, and the choice of one from a model's config.json."""

from typing import Any, TypeVar

from nanoserve.families.bloom import Bloom
from nanoserve.families.gemma import Gemma2, Gemma3
from nanoserve.families.gpt2 import Gpt2
from nanoserve.families.llama import Llama
from nanoserve.families.mistral import Mistral
from nanoserve.families.phi3 import Phi3
from nanoserve.families.qwen import Qwen2, Qwen3
from nanoserve.support.checks import brief

FAMILIES: list[type[Llama]] = [Llama, Mistral, Qwen2, Qwen3, Gemma2, Gemma3, Phi3, Gpt2, Bloom]

Family = TypeVar("Family", bound=type[Llama])


def register_family(family: Family) -> Family:
    """Let engines load the `architectures` of a subclass of `Llama`. The latest claim wins."""
    if not (isinstance(family, type) and issubclass(family, Llama)):
        raise TypeError(f"a family must be a subclass of Llama, not {brief(family)}")
    if not isinstance(vars(family).get("architectures"), tuple | list):
        raise TypeError(f"{family.__name__} must state its architectures, as a tuple of names")
    FAMILIES.append(family)
    return family


def family_for(model: str, raw: dict[str, Any]) -> Llama:
    """`raw` is the content of the model's config.json."""
    by_name = {name.lower(): family for family in FAMILIES for name in family.architectures}
    by_type = {family.model_type: family for family in FAMILIES if "model_type" in vars(family)}
    stated = raw.get("architectures")
    name = str(
        stated[0] if stated and isinstance(stated, list) else stated or raw.get("model_type")
    )
    family = (by_name if stated else by_type).get(name.lower())
    if family is None:
        known = ", ".join(name for family in FAMILIES for name in family.architectures)
        raise ValueError(f"{model} has the architecture {name[:80]!r}; supported are {known}")
    if raw.get("quantization_config") or raw.get("quantization"):
        raise ValueError(
            f"{model} is a quantised checkpoint (config.json has a quantization_config), "
            "which is not supported; use one in bfloat16, float16 or float32"
        )
    try:
        return family(raw)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"config.json of {model}: {error}") from error
