import sys

import numba
import pytest

from tests.helpers import greedy, run
from tests.policies.cases import CHUNKS, POLICIES, options, short

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("policy", POLICIES, ids=short)
def test_no_request_needs_a_kernel_that_start_up_did_not(make_engine, deep, monkeypatch, policy):
    import nanoserve.policies.kernels.cpu  # noqa: F401

    calls = set()

    def watched(kernel):
        return lambda *args: calls.add((kernel, *map(numba.typeof, args))) or kernel(*args)

    for module in [m for name, m in sys.modules.items() if name.startswith("nanoserve.")]:
        for name, kernel in list(vars(module).items()):
            if getattr(kernel, "targetoptions", {}).get("nogil"):
                monkeypatch.setattr(module, name, watched(kernel))
    engine = make_engine(deep, **options(policy))
    at_start = set(calls)
    run(engine, {"chunks": CHUNKS}, greedy(20))
    assert at_start and calls == at_start
