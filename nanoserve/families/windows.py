"""Which layers have a sliding window, for the families that mix them with full layers."""

from nanoserve.model.config import Settings
from nanoserve.support import checks


def windows_by_type(settings: Settings, slides: list[bool]) -> list[int | None]:
    """Each layer's window, or None.

    `layer_types` in config.json says which layers slide. Without that key, `slides` says so.
    """
    if "layer_types" in settings:
        kinds = ("full_attention", "sliding_attention")
        stated = checks.listed("layer_types", settings["layer_types"])
        if len(stated) != len(slides):
            raise ValueError(f"layer_types has {len(stated)} entries for {len(slides)} layers")
        slides = [
            checks.one_of("layer_types", kind, kinds) == "sliding_attention" for kind in stated
        ]
    if "sliding_window" not in settings or not any(slides):
        return [None] * len(slides)
    window = settings.size("sliding_window")
    return [window if sliding else None for sliding in slides]
