"""Which layers have a sliding window, for the families that mix them with full layers."""

from nanoserve.model.config import Settings
from nanoserve.support import checks


def windows_by_type(settings: Settings, slides: list[bool]) -> list[int | None]:
    """`sliding_window` where `layer_types` says, or without that key, where `slides` does."""
    if "layer_types" in settings:
        kinds = ("full_attention", "sliding_attention")
        stated = checks.listed("layer_types", settings["layer_types"])
        if len(stated) != len(slides):
            raise ValueError(f"layer_types has {len(stated)} entries for {len(slides)} layers")
        slides = [checks.one_of("layer_types", kind, kinds) == kinds[1] for kind in stated]
    window = (
        settings.size("sliding_window") if "sliding_window" in settings and any(slides) else None
    )
    return [window if sliding else None for sliding in slides]
