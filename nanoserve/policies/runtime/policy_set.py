"""Parses the `kv_policy` option into one policy for each task, and makes each prompt's schedule."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from nanoserve import policies as p
from nanoserve.cache.layout import CacheLayout
from nanoserve.loading.resolved import Resolved
from nanoserve.policies.kernels.reference import Packing
from nanoserve.policies.runtime.schedule import NEVER, PackedLayout, PolicySchedule
from nanoserve.support import checks

NAMED: dict[str, Any] = {
    "a_shape": p.AShape,
    "tri_shape": p.TriShape,
    "minference": p.MInference,
    "streamingllm": p.StreamingLLM,
    "snapkv": p.SnapKV,
    "pyramidkv": p.PyramidKV,
    "kivi": p.Kivi,
    "blend": p.Blend,
    "quest": p.Quest,
    "retr_attn": p.RetrAttn,
}
_KINDS = (p.PrefillReader, p.AShape, p.Evictor, p.Kivi, p.Blend, p.DecodeReader)


def _parse(text: str) -> p.Policy:
    """Parse one policy, written as name:option=value,option=value."""
    name, _, options = (part.strip() for part in text.partition(":"))
    kind, values = NAMED[checks.one_of("a KV policy", name, NAMED)], {}
    try:
        for option in filter(None, map(str.strip, options.split(","))):
            found = re.fullmatch(
                r"(\w+)\s*=\s*(true|false|-?\d{1,18}|-?\d*\.\d+)", option, re.I | re.A
            )
            if not found or found[1] in values:
                raise ValueError(
                    f"{checks.brief(option)} must be option=number, or true or false, once"
                )
            value = found[2].lower()
            number = float if "." in value else int
            values[found[1]] = value == "true" if value.isalpha() else number(value)
        checks.known_names("option", values, [option.name for option in fields(kind)])
        policy: p.Policy = kind(**values)
    except (TypeError, ValueError) as error:
        raise type(error)(f"kv_policy {name}: {error}") from None
    return policy


@dataclass(frozen=True, kw_only=True)
class PolicySet:
    """The engine's policies, at most one for each task, in the order in which they act."""

    rolling: p.StreamingLLM | None
    blend: p.Blend | None
    shape: p.AShape | None
    prefill: p.PrefillReader | None
    evictor: p.Evictor | None
    packer: p.Kivi | None
    decode: p.DecodeReader | None

    @classmethod
    def of(cls, option: Any) -> "PolicySet":
        chosen: dict[str, Any] = {}
        for item in option if isinstance(option, list | tuple) and option else [option]:
            for policy in map(_parse, item.split("+")) if isinstance(item, str) else [item]:
                if not isinstance(policy, _KINDS):
                    raise TypeError(
                        "kv_policy must be text, a policy object or a list of these; "
                        f"not {checks.brief(policy)}"
                    )
                if other := chosen.get(policy.task):
                    raise ValueError(
                        f"{name_of(other)} and {name_of(policy)} both do {policy.task}; choose one"
                    )
                chosen[policy.task] = policy
        prefill, evictor = chosen.get(p.PrefillReader.task), chosen.get(p.Evictor.task)
        rolls = isinstance(evictor, p.StreamingLLM) and evictor.rolling
        return cls(
            rolling=evictor if rolls else None,
            blend=chosen.get(p.Blend.task),
            shape=prefill if isinstance(prefill, p.AShape) else None,
            prefill=None if isinstance(prefill, p.AShape) else prefill,
            evictor=None if rolls else evictor,
            packer=chosen.get(p.Kivi.task),
            decode=chosen.get(p.DecodeReader.task),
        )

    def __post_init__(self) -> None:
        for reader in filter(None, (self.prefill, self.decode)):
            reader._require(page=1, dense_layers=0)
        if self.prefill:
            self.prefill._require(span=1, tile=1)
            if self.prefill.span % self.prefill.tile:
                raise ValueError(
                    f"the span of {name_of(self.prefill)} must be a multiple of its tile"
                )
        if self.evictor:
            self.evictor._require(observed=1)

    @property
    def span(self) -> int:
        return self.prefill.span if self.prefill else 1

    @property
    def dense_tail(self) -> int:
        return self.shape.last if isinstance(self.shape, p.TriShape) else 0

    @property
    def prefill_label(self) -> str:
        """All that the policies do to the KV before the boundary."""
        if self.shape:
            return f"a_shape {self.shape.sinks} {self.shape.window}"
        return repr(self.prefill) if self.prefill else ""

    @property
    def least_budget(self) -> int:
        return self.span + (self.evictor.observed - 1 if self.evictor else 0)

    @property
    def bound_page(self) -> int:
        """The size of the pages for which Quest keeps key bounds, or zero without Quest."""
        return self.decode.page if isinstance(self.decode, p.Quest) else 0

    @property
    def packing(self) -> Packing | None:
        return Packing(self.packer.bits, self.packer.group) if self.packer else None

    def packed_per_block(self, r: Resolved) -> int:
        """How many tokens a block holds once they are packed."""
        if (packing := self.packing) is None:
            return r.layout.block_size
        return r.layer_bytes // packing.page_bytes(r.local_model.layers[0]) * packing.group

    def schedule(
        self,
        layout: CacheLayout,
        packing: PackedLayout | None,
        boundary: int,
        documents: Sequence[int],
    ) -> PolicySchedule:
        dropped = self._dropped(layout, boundary)
        observed = self.evictor.observed if self.evictor and any(dropped) else 1
        tail = max(boundary - observed, 0) // self.span * self.span
        blended = min(documents[-1], tail) if self.blend and documents else 0
        shared = 0 if blended else max(boundary - self.dense_tail, 0) // self.span * self.span
        if not any((blended, self.shape, self.prefill, *dropped, self.packer, self.decode)):
            shared = NEVER  # nothing is done to this request
        return PolicySchedule(
            layout=layout,
            boundary=boundary,
            tail=tail,
            span=self.span,
            shared=shared,
            dropped=dropped,
            packing=packing,
            documents=tuple(
                end
                for start, end in zip([0, *documents], documents, strict=False)
                if start < blended
            ),
            blended=blended,
        )

    def _dropped(self, layout: CacheLayout, tokens: int) -> tuple[int, ...]:
        dropped = [0] * len(layout.windows)
        full = [layer_group for layer_group, _ in layout.places if not layout.windows[layer_group]]
        for layer, layer_group in enumerate(full if self.evictor else ()):
            assert self.evictor
            kept = self.evictor.keep(p.LayerSize(layer=layer, layers=len(full), tokens=tokens))
            count = max(tokens - checks.integer("an evictor's keep()", kept, 1), 0)
            if layer and count != dropped[full[0]] and not self.evictor.per_layer:
                raise ValueError(f"{name_of(self.evictor)}.keep() differs by layer; set per_layer")
            dropped[layer_group] = count
        return tuple(dropped)


def name_of(policy: p.Policy) -> str:
    return next(
        (name for name, kind in NAMED.items() if kind is type(policy)), type(policy).__name__
    )
