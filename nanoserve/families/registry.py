"""The known families, and the choice of one from a model's config.json."""

from typing import Any, TypeVar

from nanoserve.families.baichuan import Baichuan
from nanoserve.families.bert import ENCODERS
from nanoserve.families.bloom import Bloom
from nanoserve.families.gemma import Gemma2, Gemma3
from nanoserve.families.gemma4 import Gemma4
from nanoserve.families.gpt2 import Gpt2
from nanoserve.families.gpt_oss import GptOss
from nanoserve.families.granite import Granite, GraniteMoe
from nanoserve.families.llama import Llama
from nanoserve.families.mistral import Ministral3, Mistral, Mixtral
from nanoserve.families.olmo import Olmo2, Olmo3, Olmoe
from nanoserve.families.phi3 import Phi3
from nanoserve.families.qwen import Qwen2, Qwen3, Qwen3Moe
from nanoserve.families.qwen3_5 import Qwen35, Qwen35Moe
from nanoserve.families.smollm3 import SmolLM3
from nanoserve.support.checks import brief

BUILT_IN: tuple[type[Llama], ...] = (
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma2,
    Gemma3,
    Phi3,
    Gpt2,
    Bloom,
    Granite,
    SmolLM3,
    Olmo2,
    Olmo3,
    Ministral3,
    Baichuan,
    Gemma4,
    Qwen35,
    Qwen3Moe,
    Mixtral,
    GraniteMoe,
    Olmoe,
    GptOss,
    Qwen35Moe,
)
FAMILIES: list[type[Llama]] = list(BUILT_IN)
# Further values of `model_type`, beside the one that each family states.
_OTHER_TYPES: dict[str, type[Llama]] = {
    "ministral": Mistral,
    "mistral3": Ministral3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4,
    "gemma4_unified_text": Gemma4,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
}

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
    family = _choose(model, raw)
    if raw.get("per_layer_config") and not issubclass(family, Gemma4):
        raise ValueError(f"config.json of {model} has a per_layer_config, which is not supported")
    try:
        return family(raw)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"config.json of {model}: {error}") from error


def _choose(model: str, raw: dict[str, Any]) -> type[Llama]:
    """transformers goes by `model_type` alone. `architectures` also tells what the head is for."""
    by_name = {name.lower(): family for family in FAMILIES for name in family.architectures}
    by_type = {family.model_type: family for family in FAMILIES if "model_type" in vars(family)}
    stated: Any = raw.get("architectures")
    kind = raw.get("model_type")
    is_list = bool(stated) and isinstance(stated, list)
    name = str(stated[0]) if is_list else str(stated or kind)
    named = by_name.get(name.removeprefix("FSDP").lower()) if stated else None  # FSDP renames
    typed = (_OTHER_TYPES | by_type).get(str(kind).lower())
    is_base_class = name.endswith("Model") and "auto_map" not in raw
    if named is None and str(kind) in ENCODERS:
        return ENCODERS[str(kind)]
    if named is None:
        if typed and (is_base_class or not stated):
            return typed
        known = ", ".join(name for family in FAMILIES for name in family.architectures)
        known += ", and the encoders BERT, RoBERTa and XLM-RoBERTa"
        raise ValueError(f"{model} has the architecture {name[:80]!r}; supported are {known}")
    if named in BUILT_IN and typed in BUILT_IN:
        return typed
    if named in BUILT_IN and kind and not typed:
        raise ValueError(
            f"{model} has the unknown model_type {brief(kind)}, which may compute otherwise than "
            f"{name}. If it does not, set model_type to {named.model_type!r} in its config.json"
        )
    return named
