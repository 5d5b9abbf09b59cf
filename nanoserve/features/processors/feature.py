"""Calls each request's logits processors, once for each token that it samples, and in order.

So such a request takes no drafts, and no step is planned before its newest token is known.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanoserve.feature import Feature, Parts
from nanoserve.hooks import RunnerHook, SchedulerHook
from nanoserve.loading.resolved import Resolved
from nanoserve.model.decoder import Decoder
from nanoserve.request import Request
from nanoserve.step import Chunk, StepPlan
from nanoserve.support import checks
from nanoserve.support.log import logger

_NO_TOKEN_LEFT = (
    "its logits processors left only tokens that min_tokens, allowed_token_ids, bad_words or "
    "structured_outputs forbid, or a logit so large that a penalty or bias made it infinite"
)


class LogitsProcessors(Feature):
    def runner_hook(self, resolved: Resolved, model: Decoder, kv: Tensor) -> RunnerHook:
        return Calling()

    def attach(self, parts: Parts) -> None:
        parts.scheduler_hooks.append(Listing())


@dataclass
class Rows:
    """A plan's attachment: the request of each row of logits that has processors."""

    requests: dict[int, Request] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Rows, ()  # other ranks call none


class Listing(SchedulerHook):
    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        return not any(request.params.logits_processors for request in running)

    def before_launch(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> Rows | None:
        rows = Rows()
        row = 0
        for chunk in chunks:
            if chunk.sample_specs and chunk.sample_specs[0].params.logits_processors:
                rows.requests[row] = running[chunk.request_id]
            row += len(chunk.sample_specs)
        return rows if rows.requests else None


class Calling(RunnerHook):
    def edit_logits(self, plan: StepPlan, logits: Tensor) -> bool:
        rows: Rows | None = plan.attachments.get(Rows)
        if rows is None:
            return False
        for row, request in rows.requests.items():
            request.error = None
            if logits[row].isnan().any():  # the model's fault, which a processor must not hide
                continue
            try:
                logits[row] = _processed(request, logits[row])
                request.error = _NO_TOKEN_LEFT  # it is read only if no token can be sampled
            except Exception as error:  # it fails this request, and not the others of its batch
                request.error = f"a logits processor failed: {type(error).__name__}: {error}"
                logger.error(f"A logits processor of request {request.id} failed.", exc_info=True)
                logits[row] = torch.nan
        rows.requests.clear()  # a report may keep the plan
        return True


@torch.inference_mode(False)  # or its tensors could not be changed later, or enter a gradient
@torch.no_grad()
def _processed(request: Request, logits: Tensor) -> Tensor:
    """Each processor gets copies, which it may change or keep."""
    shape = logits.shape
    for processor in request.params.logits_processors or ():
        logits = processor(request.tokens[request.prompt_length :], logits.clone())
        if not isinstance(logits, Tensor) or logits.shape != shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else checks.brief(logits)
            raise TypeError(f"it must return a tensor of shape {list(shape)}, not {found}")
        if not logits.is_floating_point():
            raise TypeError(f"it must return floating-point logits, not {logits.dtype}")
        logits = logits.float()
    if not logits.max().isfinite():
        raise ValueError("it must leave a finite logit, and give no NaN and no positive infinity")
    return logits
