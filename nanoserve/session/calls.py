"""A call of `embed`, `score`, `choose` or `hidden_states`, in the form that every front end runs.

All its inputs are checked before any work starts. They become requests only a part at a time, so
that a call of any size holds few.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

from tqdm import tqdm

from nanoserve.pooling_outputs import Output, PoolingOutput
from nanoserve.session.request_group import RequestGroup
from nanoserve.session.session import Session

PART_GROUPS = 1024


class Started(NamedTuple):
    """One input's requests, which are yet to be queued."""

    groups: list[RequestGroup]
    output: Callable[[], PoolingOutput]  # to call once they have finished


@dataclass(frozen=True)
class Part(Generic[Output]):
    inputs: list[Started]

    @property
    def groups(self) -> list[RequestGroup]:
        return [group for started in self.inputs for group in started.groups]

    def outputs(self) -> list[Output]:
        return [started.output() for started in self.inputs]  # type: ignore[misc]


@dataclass(frozen=True)
class Call(Generic[Output]):
    size: int  # its inputs
    start: Callable[[int], Started]  # makes the requests of the input with this index

    def parts(self) -> Iterator[Part[Output]]:
        inputs: list[Started] = []
        groups = 0
        for index in range(self.size):
            inputs.append(self.start(index))
            groups += len(inputs[-1].groups)
            if groups >= PART_GROUPS or index + 1 == self.size:
                yield Part(inputs)
                inputs = []
                groups = 0

    def whole(self) -> Part[Output]:
        return Part([self.start(index) for index in range(self.size)])

    def run(self, session: Session, use_tqdm: bool) -> list[Output]:
        outputs: list[Output] = []
        with tqdm(total=self.size, unit="input", smoothing=0, disable=not use_tqdm) as bar:
            for part in self.parts():
                groups = part.groups
                with session.queued(groups):
                    for started in part.inputs:
                        session.wait_for(started.groups)
                        bar.update()
                outputs += part.outputs()
        return unless_all_failed(outputs)


def unless_all_failed(outputs: list[Output]) -> list[Output]:
    """If only some have failed, the others' work is kept."""
    if outputs and all(output.error for output in outputs):
        raise RuntimeError(outputs[0].error)
    return outputs
