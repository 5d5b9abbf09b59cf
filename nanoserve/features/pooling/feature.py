"""An engine has this feature from the start if its model cannot generate, and else on demand."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from nanoserve.families.bert import Bert, Roberta
from nanoserve.families.registry import family_for
from nanoserve.feature import Feature, Parts, Setup
from nanoserve.features.pooling.calls import Calls, Model
from nanoserve.features.pooling.hooks import Collector, RowKeeper
from nanoserve.features.pooling.recipe import read_recipe
from nanoserve.hooks import RunnerHook
from nanoserve.loading.linears import WeightTransform
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.model.decoder import Decoder
from nanoserve.model.formats import Affine
from nanoserve.model.weights import Weights
from nanoserve.prompts import Adapter
from nanoserve.session.inputs import InputProcessor
from nanoserve.text.control_tokens import ControlTokens

_ENCODER_BUDGET = 1024  # half the default. No decode waits for an encoder's step, so it can be long
# Options that an encoder has no use for, with their defaults.
_FOR_DECODERS = {
    "kv_offloading_size": (None, 0),
    "kv_cache_dir": (None,),
    "enable_lora": (False,),
    "speculative_model": ("auto", "none"),
    "tensor_parallel_size": (1,),
}


class Pooling(Feature):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        checkpoint = setup.checkpoint
        self._family = family_for(checkpoint.name, checkpoint.config)
        self._encoder = self._family if isinstance(self._family, Bert) else None
        self._classifies = bool(self._encoder and self._encoder.classifies)
        self._classifier = _Classifier(self._encoder) if self._classifies else None
        self._recipe = read_recipe(checkpoint)
        if self._encoder and not (self._classifies or self._recipe.poolings):
            self._recipe = replace(self._recipe, poolings=("mean",))  # as sentence-transformers
        if self._encoder or checkpoint.embeds:
            self.cannot_generate = f"{checkpoint.name} cannot generate. {self._abilities}"
            self.needs = self._needs_at_start()

    def weight_transform(
        self, resolved: Resolved, earlier: Sequence[WeightTransform]
    ) -> WeightTransform | None:
        return self._classifier

    def runner_hook(self, resolved: Resolved, model: Decoder, kv: Tensor) -> RunnerHook:
        layers = self._classifier.layers if self._classifier else ()
        return RowKeeper(resolved.backend, model, self._family.config.max_length, layers)

    def attach(self, parts: Parts) -> None:
        collector = Collector(parts.stats, whole_prompts=bool(self._encoder))
        parts.scheduler_hooks.append(collector)
        if self._encoder:
            parts.blocks.caching = False  # no two texts have the same KV
        else:
            parts.blocks.pool.hooks.append(collector)

    def calls(self, inputs: InputProcessor, adapter: Adapter | None) -> Calls:
        limit = min(inputs.max_model_len, self._trained_length)
        if not (self._encoder or self._recipe.poolings):
            limit = min(limit, inputs.max_model_len - 1)  # a score also reads its yes or no
        family = self._family
        return Calls(
            inputs,
            adapter,
            Model(
                recipe=self._recipe,
                hidden_size=family.config.hidden_size,
                limit=limit,
                is_encoder=bool(self._encoder),
                classifies=self._classifies,
                token_types=self._encoder.token_types if self._encoder else 1,
                padding_id=family.settings["pad_token_id"] if isinstance(family, Roberta) else None,
                abilities=self._abilities,
                control_tokens=self._control_tokens,
            ),
        )

    @property
    def _abilities(self) -> str:
        if self._classifies:
            return "It is a cross-encoder: call score() or hidden_states(), or /v1/rerank."
        if self._recipe.poolings:
            return "It is an embedding model: call embed() or hidden_states(), or /v1/embeddings."
        scoring = "score(), " if self._recipe.yes_and_no else ""
        calls = f"generate(), chat(), {scoring}choose() or hidden_states()"
        return f"It writes text: call {calls}, or /v1/chat/completions."

    @cached_property
    def _trained_length(self) -> int:
        """Unless the user says otherwise, a text may be as long as sentence-transformers allows."""
        most = self._family.config.max_length
        tokenizer = self.setup.tokenizer
        stated = self._recipe.max_length or (int(tokenizer.model_max_length) if tokenizer else most)
        return self.setup.config.max_model_len or min(stated, most)

    @cached_property
    def _control_tokens(self) -> ControlTokens | None:
        tokenizer = self.setup.tokenizer
        if tokenizer is None or self.setup.config.parse_special_tokens:
            return None
        return ControlTokens(tokenizer)

    def _needs_at_start(self) -> Requirements:
        length = min(self._trained_length, self._family.config.max_length)
        needs = Requirements(adapt_model=lambda model: replace(model, max_length=length))
        if not self._encoder:
            return needs
        budget = max(length, _ENCODER_BUDGET)
        return replace(needs, rules=_rules, min_token_budget=budget, most_blocks=_blocks_in_flight)


class _Classifier(WeightTransform):
    """Reads the layers that turn the first token's state into the labels' logits."""

    def __init__(self, family: Bert | None) -> None:
        assert family
        self._family = family
        self.layers: Sequence[Affine] = ()

    def read_from(self, weights: Weights) -> Weights:
        self.layers = self._family.classifier(weights)
        return weights


def _blocks_in_flight(resolved: Resolved) -> int:
    """An encoder's KV lasts for one step, and two steps may overlap."""
    return 2 * (resolved.layout.blocks_for(resolved.token_budget) + resolved.max_chunks)


def _rules(resolved: Resolved) -> Iterable[Rule]:
    length = resolved.local_model.max_length
    yield Rule(
        resolved.token_budget < length,
        f"an encoder reads a text in one step, so max_num_batched_tokens must be at least its "
        f"max_model_len of {length}; raise it, or leave it out",
    )
    for name, defaults in _FOR_DECODERS.items():
        is_set = getattr(resolved.config, name) not in defaults
        yield Rule(is_set, f"{name} is for models that generate, not encoders; leave it out")
