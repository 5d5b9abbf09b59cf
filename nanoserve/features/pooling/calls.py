"""Checks the arguments of `embed`, `score`, `choose` and `hidden_states`, and makes their requests.

Every request has max_tokens=0, so it ends when its prompt is computed. Nothing here queues work.
"""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from nanoserve.features.pooling import options as choices
from nanoserve.features.pooling.hooks import Wanted
from nanoserve.features.pooling.recipe import ACTIVATIONS, POOLINGS, Recipe
from nanoserve.features.pooling.texts import TextReader, blaming, in_order, pair_template, pairs_of
from nanoserve.pooling_outputs import ChoiceOutput, EmbeddingOutput, Floats, ScoringOutput
from nanoserve.prompts import Adapter, LoRARequest, TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.calls import Call, Started
from nanoserve.session.inputs import InputProcessor
from nanoserve.session.request_group import RequestGroup
from nanoserve.support import checks
from nanoserve.text.control_tokens import ControlTokens
from nanoserve.text.segments import Segments
from nanoserve.text.tokenizer import template_source

_ONLY_PROMPT = SamplingParams(max_tokens=0, detokenize=False, seed=0)


@dataclass(frozen=True, kw_only=True)
class Model:
    """What the calls need to know of the engine's model."""

    recipe: Recipe
    hidden_size: int
    limit: int  # of the tokens in a text or a pair
    is_encoder: bool
    classifies: bool
    token_types: int
    padding_id: int | None  # RoBERTa does not count this token's position, and we would
    abilities: str  # a sentence that says what it can do
    control_tokens: ControlTokens | None


@dataclass(frozen=True)
class Calls:
    inputs: InputProcessor
    adapter: Adapter | None
    model: Model

    def start(self, name: str, *arguments: Any, **options: Any) -> Call[Any]:
        """The call of this name. A misspelt keyword gets a hint."""
        method = getattr(self, name)
        if options and name != "choose":  # which checks those of a chat itself
            checks.known_names("keyword", options, list(signature(method).parameters))
        call: Call[Any] = method(*arguments, **options)
        return call

    def embed(
        self,
        texts: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequest | None = None,
        cache_salt: str = "",
        priority: int = 0,
    ) -> Call[EmbeddingOutput]:
        recipe = self.model.recipe
        self._require(bool(recipe.poolings), "embed")
        size = len(recipe.poolings) * self.model.hidden_size
        size = min(size, recipe.size or size)
        if dimensions is not None:
            size = checks.integer("dimensions", dimensions, 1, size)
        template = None
        if recipe.uses_template:
            template = template_source(self.inputs.prompts.tokenizer, None, has_tools=False)
        reader = self._reader(truncate_prompt_tokens, prompt_name, prompt, template)
        given = _one_or_many("texts", texts)
        read = reader.read(given, "text")
        self._check("text", (each.ids for each in read), _ONLY_PROMPT)
        submit = self._submitter(lora_request, cache_salt, priority)
        # Vectors allocated one by one, between the steps' buffers, would fragment the heap.
        vectors = np.empty((len(read), size), np.float32)

        def start(index: int) -> Started:
            ids = read[index].ids
            has_prompt = isinstance(given[index], str) and not recipe.pools_prompt
            first = min(reader.prompt_length, len(ids) - 1) if has_prompt else 0
            positions = range(first, len(ids))
            if recipe.poolings in (("cls",), ("lasttoken",)):  # the other rows can stay behind
                positions = positions[:1] if recipe.poolings == ("cls",) else positions[-1:]
            reduce = partial(_pool, recipe, first, dimensions, vectors[index])
            return _embedding(ids, Wanted(positions, reduce, len(ids)), submit)

        return Call(len(read), start)

    def score(
        self,
        query: Any,
        documents: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        chat_template: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequest | None = None,
        cache_salt: str = "",
        priority: int = 0,
    ) -> Call[ScoringOutput]:
        model = self.model
        recipe = model.recipe
        self._require(model.classifies or not (model.is_encoder or recipe.poolings), "score")
        template = None
        if recipe.uses_template or chat_template or not (model.classifies or recipe.yes_and_no):
            template = pair_template(self.inputs.prompts.tokenizer, chat_template)
            if template is None and chat_template:
                raise ValueError("chat_template must write the roles query and document")
            if template is None:
                raise ValueError(
                    f"{self.inputs.model} has no way to score. {model.abilities} To have it answer "
                    "yes or no, pass a chat_template that writes the roles query and document"
                )
        reader = self._reader(truncate_prompt_tokens, prompt_name, prompt, template)
        read = reader.read(pairs_of(query, documents), "document")
        submit = self._submitter(lora_request, cache_salt, priority)
        if model.classifies:
            self._check("document", (each.ids for each in read), _ONLY_PROMPT)
            return Call(len(read), lambda index: self._classify(read[index], submit))
        answers = self._yes_and_no()
        self._check(
            "document", (np.append(each.ids, max(answers)) for each in read), choices.SCORED
        )
        return Call(len(read), lambda index: self._ask(read[index].ids, answers, submit))

    def choose(
        self,
        prompts: Any,
        options: Sequence[str],
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **chat_options: Any,
    ) -> Call[ChoiceOutput]:
        self._require(not (self.model.is_encoder or self.model.recipe.poolings), "choose")
        options = choices.checked(options)
        questions = []
        for index, prompt in enumerate(choices.one_or_many(prompts)):
            with blaming("prompt", index):
                questions.append(choices.read_question(self.inputs, prompt, options, chat_options))
        longest = (np.append(each.ids, max(each.endings, key=len)) for each in questions)
        self._check("prompt", longest, choices.SCORED)
        submitters = {
            salt: self._submitter(lora_request, salt, priority)
            for salt in {question.cache_salt for question in questions}
        }

        def start(index: int) -> Started:
            question = questions[index]
            submit = submitters[question.cache_salt]
            groups = choices.start(question.ids, question.endings, submit)

            def output() -> ChoiceOutput:
                totals, error = choices.totals(groups, len(question.ids))
                shares = None if error else dict(zip(options, choices.softmax(totals), strict=True))
                return ChoiceOutput(
                    probabilities=shares, **_facts(question.ids, groups[0], None, error)
                )

            return Started(groups, output)

        return Call(len(questions), start)

    def hidden_states(
        self, prompt: Any, *, lora_request: LoRARequest | None = None, priority: int = 0
    ) -> Call[EmbeddingOutput]:
        """Its one output's `embedding` has a row for each token."""
        salt = ""
        if self.model.is_encoder:  # it reads a text as `embed` does
            (read,) = self._reader(None, None, "", None).read([_unwrapped(prompt)], "prompt")
            ids = read.ids
        else:
            if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | Mapping):
                raise TypeError(
                    "hidden_states takes one text or its token ids; for a conversation, pass what "
                    "the tokenizer's apply_chat_template gives"
                )
            with blaming("prompt", 0):
                tokenized = self.inputs.prompts.read(prompt)
                self.inputs.check_ids("it", tokenized.ids)
            ids = np.array(tokenized.ids, np.int32)
            salt = tokenized.cache_salt
        self._check("prompt", [ids], _ONLY_PROMPT)
        submit = self._submitter(lora_request, salt, priority)
        wanted = Wanted(range(len(ids)), np.copy, len(ids))
        return Call(1, lambda _: _embedding(ids, wanted, submit))

    def _classify(self, read: Segments, submit: choices.Submit) -> Started:
        def reduce(rows: Floats) -> Any:
            (logits,) = rows.astype(np.float64)
            default = "Sigmoid" if len(logits) == 1 else "Identity"
            scores = ACTIVATIONS[self.model.recipe.activation or default](logits).astype(np.float32)
            return float(scores[0]) if len(scores) == 1 else scores

        first_length = read.first_length if self.model.token_types > 1 else len(read.ids)
        wanted = Wanted(range(1), reduce, first_length, classifies=True)
        group = submit(read.ids, wanted)
        return Started(
            [group], lambda: ScoringOutput(score=wanted.result, **_facts(read.ids, group, wanted))
        )

    def _ask(self, ids: Any, answers: tuple[int, int], submit: choices.Submit) -> Started:
        """A decoder's score is the logit of yes, less that of no."""
        groups = choices.start(ids, [[token] for token in answers], submit)

        def output() -> ScoringOutput:
            (yes, no), error = choices.totals(groups, len(ids))
            activation = ACTIVATIONS[self.model.recipe.activation or "Sigmoid"]
            score = None if error else float(np.float32(activation(yes - no)))
            return ScoringOutput(score=score, **_facts(ids, groups[0], None, error))

        return Started(groups, output)

    def _yes_and_no(self) -> tuple[int, int]:
        if self.model.recipe.yes_and_no:
            return self.model.recipe.yes_and_no
        encode = partial(self.inputs.prompts.tokenizer.encode, add_special_tokens=False)
        yes = encode("yes")
        no = encode("no")
        if len(yes) != 1 or len(no) != 1:
            raise ValueError(f"{self.inputs.model} lacks a token for yes or no; use choose()")
        return yes[0], no[0]

    def _require(self, is_able: bool, action: str) -> None:
        if not is_able:
            raise ValueError(f"{self.inputs.model} cannot {action}. {self.model.abilities}")

    def _reader(
        self, truncate_to: int | None, name: str | None, prompt: str | None, template: str | None
    ) -> TextReader:
        recipe = self.model.recipe
        if name is not None and prompt is not None:
            raise ValueError("give either prompt_name or prompt")
        if name is not None and not recipe.prompts:
            raise ValueError(f"{self.inputs.model} has no named prompts; pass the text as prompt")
        if name is not None:
            prompt = recipe.prompts[checks.one_of("prompt_name", name, recipe.prompts)]
        return TextReader(
            self.inputs,
            recipe,
            self.model.control_tokens,
            limit=self.model.limit,
            truncate_to=truncate_to,
            prompt=recipe.default_prompt if prompt is None else checks.text("prompt", prompt),
            template=template,
        )

    def _check(self, noun: str, inputs: Iterable[Any], params: SamplingParams) -> None:
        """Refuse now what would otherwise end the call after some of its work was done."""
        for index, ids in enumerate(inputs):
            with blaming(noun, index):
                prompt = TokenizedPrompt(None, ids.tolist())
                self.inputs.check_prompt(prompt, params)
                if self.model.padding_id in prompt.ids:
                    raise ValueError("it has the padding token, which no input needs")

    def _submitter(
        self, lora_request: LoRARequest | None, cache_salt: str, priority: int
    ) -> choices.Submit:
        adapter = self.adapter or self.inputs.open_adapter(lora_request)
        salt = checks.text("cache_salt", cache_salt)
        priority = self.inputs.check_priority(priority)
        blank = TokenizedPrompt(None, [], salt, adapter=adapter, priority=priority)

        def submit(ids: Any, wanted: Wanted | None) -> RequestGroup:
            prompt = replace(
                blank, ids=ids.tolist(), attachments={Wanted: wanted} if wanted else {}
            )
            return self.inputs.checked_group(prompt, _ONLY_PROMPT if wanted else choices.SCORED)

        return submit


def _one_or_many(name: str, given: Any) -> list[Any]:
    """Each is a text, or token ids."""
    if isinstance(given, str | Mapping):
        given = [given]
    items = in_order(name, given)
    items = [items] if items and isinstance(items[0], numbers.Integral) else items
    return [_unwrapped(item) for item in items]


def _unwrapped(item: Any) -> Any:
    """vLLM's programs also give a text or its ids in a dict."""
    is_wrapped = isinstance(item, Mapping) and item.keys() in ({"prompt"}, {"prompt_token_ids"})
    return next(iter(item.values())) if is_wrapped else item


def _embedding(ids: Any, wanted: Wanted, submit: choices.Submit) -> Started:
    group = submit(ids, wanted)
    return Started(
        [group], lambda: EmbeddingOutput(embedding=wanted.result, **_facts(ids, group, wanted))
    )


def _pool(recipe: Recipe, first: int, dimensions: int | None, out: Floats, rows: Floats) -> Floats:
    exact = rows.astype(np.float64)
    vector = np.concatenate([POOLINGS[name](exact, first) for name in recipe.poolings])
    vector = vector[:dimensions]
    if recipe.normalizes:
        vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
    out[:] = vector[: len(out)]
    return out


def _facts(
    ids: Any, group: RequestGroup, wanted: Wanted | None, error: str | None = None
) -> dict[str, Any]:
    """What every kind of output has."""
    request = group.requests[0]
    error = error or (wanted and wanted.error) or choices.unfinished_because(group)
    return {"_ids": ids, "num_cached_tokens": request.cached_tokens or 0, "error": error}
