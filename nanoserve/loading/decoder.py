"""Builds the records of `model/decoder.py`: the back end makes an operation of each weight."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from nanoserve.backends.base import QkvWeights
from nanoserve.families.experts import ExpertPart, MakeExperts
from nanoserve.families.experts.select import experts_for
from nanoserve.families.recurrent.select import recurrence_for
from nanoserve.families.variants import layer_weights
from nanoserve.loading.linears import (
    Projection,
    Role,
    Site,
    Transforms,
    each_expert,
    layer_linears,
    outer_linears,
    recurrent_rows,
)
from nanoserve.loading.resolved import Resolved
from nanoserve.model.decoder import Decoder, Layer, Mlp, SelfAttention
from nanoserve.model.encoder import EncoderLayer
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Linear, Norm, Rotary, TokenOp
from nanoserve.model.rope import Rope
from nanoserve.model.variants import (
    EndOfLayer,
    MixtureOfExperts,
    PerLayerEmbedding,
    QkvNorm,
    RecurrentMixer,
    RotaryWithScaledQueries,
    SigmoidGate,
)
from nanoserve.model.weights import (
    AttentionWeights,
    ExpertWeights,
    MlpWeights,
    OuterWeights,
    RecurrentWeights,
    Weights,
)
from nanoserve.support.host import trim_heap

Linears = dict[Role, Linear]  # of one layer
_ACTIVATED: tuple[Role, ...] = ("up", "end_gate")
_EXPERT_ROLES: dict[ExpertPart, Role] = {
    "router": "router",
    "up": "expert_up",
    "down": "expert_down",
}


class DecoderBuilder:
    def __init__(self, resolved: Resolved, transforms: Transforms) -> None:
        self._resolved = resolved
        self._backend = resolved.backend
        self._config = resolved.local_model
        self._transforms = transforms
        self._ropes = list(dict.fromkeys(self._config.ropes))  # without repeats
        self._wraps_each_expert = any(step.wraps_each_expert for step in transforms.steps)

    def build(self, weights: Weights, after_layer: Callable[[], object]) -> Decoder:
        # The largest tensors go first, so that their copies do not add to the peak of memory.
        without_layers = self._outer(self._resolved.family.outer(weights))
        layers = []
        for index in range(len(self._config.layers)):
            layers.append(self._layer(weights, index))
            trim_heap()  # or the copies made for many experts can double the model's memory
            after_layer()
        fused = self._backend.fuse(layers) if self._may_fuse() else None
        return replace(without_layers, layers=layers, fused=fused)

    def _may_fuse(self) -> bool:
        if self._config.experts and self._wraps_each_expert:
            return False  # a kernel for all layers does not tell the experts whose rows they get
        return len({len(rope.frequencies) for rope in self._ropes}) == 1

    def _outer(self, outer: OuterWeights) -> Decoder:
        head = self._table(outer.head, "vocabulary")
        is_tied = outer.embedding is outer.head
        cap = self._config.logit_cap
        return Decoder(
            config=self._config,
            embedding=head if is_tied else self._table(outer.embedding, "vocabulary"),
            rotaries=[self._rotary(rope) for rope in self._ropes],
            layers=[],
            norm=self._backend.norm(outer.norm),
            head=head,
            positions=self._table(outer.positions, "positions") if outer.positions else None,
            embedding_norm=self._norm(outer.embedding_norm),
            per_layer_embedding=self._per_layer_embedding(outer),
            soft_cap=None if cap is None else partial(self._backend.soft_cap, cap=cap),
        )

    def _layer(self, source: Weights, index: int) -> Layer:
        weights = layer_weights(self._resolved.family, source, index)
        whole_spec = self._resolved.model.layers[index]
        projections = layer_linears(weights, whole_spec, index, self._transforms)
        linears = {role: self._linear(Site(index, role), p) for role, p in projections.items()}

        attention: SelfAttention | RecurrentMixer
        if isinstance(weights.mixer, AttentionWeights):
            attention = self._attention(weights.mixer, index, linears, projections.get("qkv"))
        else:
            attention = self._recurrent(weights.mixer, index, linears)

        mlp: Mlp | MixtureOfExperts
        if isinstance(weights.mlp, MlpWeights):
            mlp = self._mlp(weights.mlp, linears)
            mlp_norm = self._norm(weights.mlp.norm)
        else:
            mlp = self._experts(weights.mlp, index, linears)
            mlp_norm = None

        end = None
        if weights.end:
            end = EndOfLayer(
                index=index,
                scale=weights.end.scale,
                gate=linears.get("end_gate"),
                out=linears.get("end_out"),
                norm=self._norm(weights.end.norm),
            )
        make_layer: Callable[..., Any] = EncoderLayer if self._config.is_encoder else Layer
        layer: Layer = make_layer(
            attention_norm=self._norm(weights.mixer.norm),
            attention=attention,
            mlp_norm=mlp_norm,
            mlp=mlp,
            rotary_index=self._ropes.index(self._config.ropes[index]),
            end=end,
        )
        return layer

    def _attention(
        self, weights: AttentionWeights, index: int, linears: Linears, qkv: Projection | None
    ) -> SelfAttention:
        spec = self._config.layers[index]
        # With further norms, or another layer's keys, the weights do not predict a channel's size.
        shares_kv = any(layer.kv_from is not None for layer in self._config.layers)
        source = None
        if qkv and weights.norm and not (weights.value_norm or shares_kv):
            rope_pairs = len(self._config.ropes[index].frequencies)
            source = QkvWeights(weights.norm, qkv.layer, rope_pairs)
        sinks = None
        if weights.sinks is not None:
            heads = self._transforms.rank_rows((len(weights.sinks), 1))
            sinks = weights.sinks[heads.to(weights.sinks.device)]
        return SelfAttention(
            qkv=linears["whole_qkv" if weights.whole_qk_norms else "qkv"],
            paged_attention=self._backend.attention(spec, weights.qk_norms, source, sinks),
            out=linears["out"],
            layer_group=spec.group,
            qkv_norm=self._qkv_norm(weights, index),
            gate=self._sigmoid_gate(linears.get("attention_gate")),
            post_norm=self._norm(weights.post_norm),
        )

    def _mlp(self, weights: MlpWeights, linears: Linears) -> Mlp:
        post_norm = self._norm(weights.post_norm)
        return Mlp(gate_up=linears["up"], down=linears["down"], post_norm=post_norm)

    def _linear(self, site: Site, projection: Projection) -> Linear:
        activation = self._config.activation if site.role in _ACTIVATED else None
        linear = self._backend.linear(projection.layer, gate=projection.gate, activation=activation)
        wrapped: Linear = self._transforms.wrap(linear, site)
        return wrapped

    def _table(self, layer: Affine, role: Role) -> Linear:
        site = Site(None, role)
        return self._linear(site, self._transforms.apply(site, layer))

    def _norm(self, norm: Norm | None) -> TokenOp | None:
        return self._backend.norm(norm) if norm else None

    def _rotary(self, rope: Rope) -> Rotary:
        rotary = self._backend.rotary(rope.frequencies, rope.scale)
        if rope.query_scales is None:
            return rotary
        scales = rope.query_scales.to(self._backend.device)
        return RotaryWithScaledQueries(rotary, scales, rope.query_span)

    # ---- The parts in `model/variants.py` --------------------------------------------------------

    def _sigmoid_gate(self, linear: Linear | None) -> SigmoidGate | None:
        return SigmoidGate(linear, self._backend.sigmoid) if linear else None

    def _qkv_norm(self, weights: AttentionWeights, index: int) -> QkvNorm | None:
        if not (weights.whole_qk_norms or weights.value_norm):
            return None
        whole = self._resolved.model.layers[index]
        runs = [(heads, whole.head_size) for heads in (whole.heads, whole.kv_heads, whole.kv_heads)]
        whole_qk = None
        if weights.whole_qk_norms:
            q_norm, k_norm = weights.whole_qk_norms
            whole_qk = (self._backend.norm(q_norm), self._backend.norm(k_norm))
        return QkvNorm(
            whole_qk=whole_qk,
            widths=[heads * size for heads, size in runs],
            rank_columns=self._transforms.rank_rows(*runs).to(self._backend.device),
            value=self._norm(weights.value_norm),
            kv_heads=self._config.layers[index].kv_heads,
            head_size=whole.head_size,
        )

    def _recurrent(self, weights: RecurrentWeights, index: int, linears: Linears) -> RecurrentMixer:
        whole_spec = self._resolved.model.layers[index]
        qkv_rows, _, heads = recurrent_rows(weights, whole_spec, self._transforms)
        of_rank = replace(
            weights,
            convolution=weights.convolution[qkv_rows],
            step_bias=weights.step_bias[heads],
            log_decay=weights.log_decay[heads],
        )
        places = self._resolved.geometry.places[index]
        return RecurrentMixer(
            qkv_gate=linears["recurrent_input"],
            rates=linears["rates"],
            recurrence=recurrence_for(self._backend, self._config.layers[index], of_rank, places),
            out=linears["out"],
        )

    def _experts(self, weights: ExpertWeights, index: int, linears: Linears) -> MixtureOfExperts:
        def wrap_part(linear: Linear, part: ExpertPart) -> Linear:
            wrapped: Linear = self._transforms.wrap(linear, Site(index, _EXPERT_ROLES[part]))
            return wrapped

        each = each_expert(weights, index, self._transforms)
        experts = self._make_experts(weights, each, wrap_part if self._wraps_each_expert else None)
        dense = weights.beside
        return MixtureOfExperts(
            experts=self._transforms.wrap(experts, Site(index, "experts")),
            post_norm=self._norm(weights.post_norm),
            dense=self._mlp(dense, linears) if dense else None,
            dense_norm=self._norm(dense.norm) if dense else None,
            dense_gate=self._sigmoid_gate(linears.get("dense_gate")),
            gate_norm=self._norm(weights.norm) if weights.beside_gate else None,
            joint_norm=self._norm(weights.joint_norm),
        )

    @cached_property
    def _make_experts(self) -> MakeExperts:
        """All layers share it, and so share their working memory."""
        assert self._config.experts
        return experts_for(self._backend, self._config.experts, self._config.activation)

    def _per_layer_embedding(self, outer: OuterWeights) -> PerLayerEmbedding | None:
        weights = outer.layer_embeddings
        if weights is None:
            return None
        ((site, projection),) = outer_linears(outer, self._transforms).items()
        return PerLayerEmbedding(
            table=self._table(weights.table, "vocabulary"),
            scale=weights.scale,
            projection=self._linear(site, projection),
            norm=self._backend.norm(weights.norm),
            layers=len(self._config.layers),
        )
