"""Makes Triton's interpreter run programs in a shuffled order, and fail on what a card may not.

An access is *stray* if it lies outside every tensor that the launch was given. Two programs *race*
if they touch one address, at least one of them writes it, and no atomic operation orders them.
"""

import itertools
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch


class UnsafeKernel(AssertionError):
    pass


class Access(NamedTuple):
    program: int  # its turn
    addresses: np.ndarray
    writes: bool
    follows: frozenset  # the programs whose accesses an atomic operation has put before this one


def extent(tensor):
    """Its first byte, and the byte after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class Launch:
    def __init__(self, name, arguments):
        self.name = name
        tensors = [x for x in arguments if isinstance(x, torch.Tensor) and x.numel()]
        self.extents = [extent(tensor) for tensor in tensors]
        self.accesses = []
        self.released = defaultdict(frozenset)  # by a counter's address: who has written before it
        self.stray = None

    def shuffle(self, grid):
        programs = list(itertools.product(*map(range, grid)))
        random.Random(len(programs)).shuffle(programs)
        self.turns = enumerate(programs)

    def next_program(self):
        self.program, ids = next(self.turns)
        self.follows = frozenset()
        return ids

    def allows(self, pointers, mask, writes):
        """Note an access. A stray one must not be carried out, or it could end the process."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return True
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low = int(addresses.min())
        high = int(addresses.max()) + size
        if not any(first <= low and high <= end for first, end in self.extents):
            self.stray = self.stray or ("write" if writes else "read")
            return False
        self.accesses.append(Access(self.program, addresses, writes, self.follows))
        return True

    def synchronize(self, address, semantics):
        if "ACQUIRE" in semantics:
            self.follows |= self.released[address]
        if "RELEASE" in semantics:
            self.released[address] |= self.follows | {self.program}

    def check(self):
        if self.stray:
            raise UnsafeKernel(f"{self.name} makes a stray {self.stray}")
        for earlier, later in self.conflicts():
            if earlier.program not in later.follows:
                raise UnsafeKernel(f"two programs of {self.name} race")

    def conflicts(self):
        """Pairs of accesses by different programs to one address, with a write among them."""
        writes = [access for access in self.accesses if access.writes]
        if not writes or self.program == 0:
            return
        low = min(access.addresses.min() for access in writes)
        high = max(access.addresses.max() for access in writes)
        near = [a for a in self.accesses if a.addresses.max() >= low and a.addresses.min() <= high]
        written = np.unique(np.concatenate([access.addresses for access in writes]))
        owners = np.repeat(np.arange(len(near)), [len(access.addresses) for access in near])
        addresses = np.concatenate([access.addresses for access in near])
        places = np.searchsorted(written, addresses).clip(max=len(written) - 1)
        hits = written[places] == addresses
        places, owners = places[hits], owners[hits]
        programs = np.array([access.program for access in near])[owners]
        any_program = np.empty(len(written), int)
        any_program[places] = programs
        for place in np.unique(places[programs != any_program[places]]):
            touching = [near[i] for i in np.unique(owners[places == place])]
            for earlier, later in itertools.combinations(touching, 2):
                if earlier.program != later.program and (earlier.writes or later.writes):
                    yield earlier, later


def install():
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    plain = dict(vars(builder))
    run = interpreter.GridExecutor.__call__
    launch = None

    def run_checked(executor, *arguments, **keywords):
        nonlocal launch
        launch = Launch(executor.fn.__name__, [*arguments, *keywords.values()])
        run(executor, *arguments, **keywords)
        launch.check()

    def set_grid_dim(self, *grid):
        launch.shuffle(grid)
        plain["set_grid_dim"](self, *grid)

    def set_grid_idx(self, *_):
        plain["set_grid_idx"](self, *launch.next_program())

    def checked(pointers, mask, writes):
        if launch.allows(pointers, mask, writes):
            return mask
        return interpreter.TensorHandle(np.zeros_like(mask.data), mask.dtype)

    def load(self, pointers, mask, *rest):
        return plain["create_masked_load"](self, pointers, checked(pointers, mask, False), *rest)

    def store(self, pointers, values, mask, *rest):
        mask = checked(pointers, mask, True)
        return plain["create_masked_store"](self, pointers, values, mask, *rest)

    def atomic(self, operation, pointers, values, mask, semantics, scope):
        for address in pointers.data.flat:
            if not any(first <= address < end for first, end in launch.extents):
                raise UnsafeKernel(f"{launch.name} makes a stray atomic operation")
            launch.synchronize(int(address), semantics.name)
        return plain["create_atomic_rmw"](self, operation, pointers, values, mask, semantics, scope)

    interpreter.GridExecutor.__call__ = run_checked
    builder.set_grid_dim = set_grid_dim
    builder.set_grid_idx = set_grid_idx
    builder.create_masked_load = load
    builder.create_masked_store = store
    builder.create_atomic_rmw = atomic
