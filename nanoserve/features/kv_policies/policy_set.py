"""Parses the `kv_policy` option into one policy for each task, and makes each prompt's schedule."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from nanoserve import policies as p
from nanoserve.cache.layout import CacheLayout
from nanoserve.features.kv_policies.schedule import NEVER, PackedLayout, PolicySchedule
from nanoserve.loading.resolved import Resolved
from nanoserve.policies.kernels.reference import Packing
from nanoserve.policies.key_index import KeyIndex
from nanoserve.policies.retriever import Retriever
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
    "h2o": p.H2O,
    "inf_llm": p.InfLLM,
    "shadowkv": p.ShadowKV,
}
_KINDS = (p.PrefillReader, p.AShape, p.Evictor, p.Kivi, p.Blend, p.DecodeReader)


def _parse(text: str) -> p.Policy:
    """Parse one policy, written as name:option=value,option=value."""
    name, _, options = (part.strip() for part in text.partition(":"))
    kind = NAMED[checks.one_of("a KV policy", name, NAMED)]
    values = {}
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


def _choose(chosen: dict[str, Any], policy: p.Policy) -> None:
    """Give the policy its task. A retriever both evicts and selects what a decode reads."""
    if isinstance(policy, p.RetrAttn) and policy.index is True:
        policy = KeyIndex(**{field.name: getattr(policy, field.name) for field in fields(KeyIndex)})
    if isinstance(policy, p.Observer) and not isinstance(policy, p.Evictor | p.DecodeReader):
        raise TypeError(
            f"{name_of(policy)} is an Observer, so it must be an evictor or a decode reader"
        )
    acts_later = isinstance(policy, p.DecodeEvictor | p.DecodeReader)
    if isinstance(policy, p.Observer) and not (policy.observes_prompt or acts_later):
        raise TypeError(f"{name_of(policy)} evicts only once, so it must observe the prompt")
    for task in (policy.task, p.DecodeReader.task)[: 1 + isinstance(policy, Retriever)]:
        if other := chosen.get(task):
            raise ValueError(f"{name_of(other)} and {name_of(policy)} both do {task}; choose one")
        chosen[task] = policy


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
                _choose(chosen, policy)
        prefill = chosen.get(p.PrefillReader.task)
        evictor = chosen.get(p.Evictor.task)
        rolls = isinstance(evictor, p.StreamingLLM) and evictor.rolling
        return cls(
            rolling=evictor if rolls else None,
            blend=chosen.get(p.Blend.task),
            shape=prefill if isinstance(prefill, p.AShape) else None,
            prefill=None if isinstance(prefill, p.AShape) else prefill,
            evictor=None if rolls else evictor,
            packer=chosen.get(p.Kivi.task),
            decode=None if isinstance(evictor, Retriever) else chosen.get(p.DecodeReader.task),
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
        if isinstance(self.evictor, p.DecodeEvictor):
            self.evictor._require(interval=1)
        if isinstance(self.decode, p.PageReader):
            self.decode._require(budget=self.decode.page, vectors=1)
        for observer in self.observers:
            checks.integer("span", observer.span, 1)

    @property
    def retriever(self) -> Retriever | None:
        return self.evictor if isinstance(self.evictor, Retriever) else None

    @property
    def observers(self) -> list[p.Observer]:
        both: list[object] = [self.evictor, self.decode]
        return [policy for policy in both if isinstance(policy, p.Observer)]

    @property
    def prompt_observers(self) -> list[p.Observer]:
        return [observer for observer in self.observers if observer.observes_prompt]

    @property
    def prefill_span(self) -> int:
        return self.prefill.span if self.prefill else 1

    @property
    def span(self) -> int:
        """Before the boundary, steps end at multiples of this."""
        return math.lcm(self.prefill_span, *(observer.span for observer in self.prompt_observers))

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
    def summary_page(self) -> int:
        """The size of the pages that have summaries, or zero if none has."""
        return self.decode.page if isinstance(self.decode, p.Quest | p.PageReader) else 0

    @property
    def packing(self) -> Packing | None:
        return Packing(self.packer.bits, self.packer.group) if self.packer else None

    def packed_per_block(self, resolved: Resolved) -> int:
        """How many tokens a block holds once they are packed."""
        if (packing := self.packing) is None:
            return resolved.layout.block_size
        return (
            resolved.layer_bytes
            // packing.page_bytes(resolved.local_model.layers[0])
            * packing.group
        )

    def schedule(
        self,
        layout: CacheLayout,
        packing: PackedLayout | None,
        boundary: int,
        documents: Sequence[int],
        longest: int = NEVER,  # that this request, or one that shares its context, can become
    ) -> PolicySchedule:
        kept = self._kept(layout, boundary)
        dropped = tuple(max(boundary - count, 0) for count in kept)
        interval = self.evictor.interval if isinstance(self.evictor, p.DecodeEvictor) else 0
        interval = interval if longest > min(kept) else 0
        # An evictor that will never drop a token of this request need not observe it.
        observed = isinstance(self.decode, p.Observer) or bool(
            self.observers and (interval or any(dropped))
        )
        observed_prompt = observed and bool(self.prompt_observers)
        span = self.span if observed_prompt else self.prefill_span
        last_queries = self.evictor.observed if self.evictor and any(dropped) else 1
        tail = max(boundary - last_queries, 0) // span * span
        blended = min(documents[-1], tail) if self.blend and documents else 0
        shared = max(boundary - self.dense_tail, 0) // span * span
        if not any(
            (blended, self.shape, self.prefill, *dropped, interval, self.packer, self.decode)
        ):
            shared = NEVER  # nothing is done to this request
        starts = zip([0, *documents], documents, strict=False)
        return PolicySchedule(
            layout=layout,
            boundary=boundary,
            tail=tail,
            span=span,
            looks_ahead=self.prefill_span > 1,
            shared=0 if blended or observed_prompt else shared,
            dropped=dropped,
            packing=packing,
            documents=tuple(min(end, blended) for start, end in starts if start < blended),
            blended=blended,
            recomputed=int(self.blend.ratio * blended) if self.blend else 0,
            interval=interval,
            kept=kept,
            observed_prompt=observed_prompt,
        )

    def _kept(self, layout: CacheLayout, tokens: int) -> tuple[int, ...]:
        """The most tokens that each layer group keeps."""
        kept = [NEVER] * len(layout.windows)
        full = [layer_group for layer_group, _ in layout.places if not layout.windows[layer_group]]
        most = NEVER if isinstance(self.evictor, p.DecodeEvictor) else tokens
        for layer, layer_group in enumerate(full if self.evictor else ()):
            assert self.evictor
            count = self.evictor.keep(p.LayerSize(layer=layer, layers=len(full), tokens=tokens))
            count = min(checks.integer("an evictor's keep()", count, 1), most)
            if layer and count != kept[full[0]] and not self.evictor.per_layer:
                raise ValueError(f"{name_of(self.evictor)}.keep() differs by layer; set per_layer")
            kept[layer_group] = count
        return tuple(kept)


def name_of(policy: object) -> str:
    names = {kind: name for name, kind in NAMED.items()} | {KeyIndex: "retr_attn:index=true"}
    return names.get(type(policy), type(policy).__name__)
