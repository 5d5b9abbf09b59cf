"""Policies on Triton's kernels, against their slow, unpaged versions."""

from dataclasses import replace

import pytest

from tests.gpu.device import triton_device
from tests.policies import cases
from tests.policies.conftest import deep  # noqa: F401 (a fixture)
from tests.policies.test_right_answer import PARAMS, check


@pytest.mark.parametrize("policy", [cases.ROLLING, *cases.POLICIES[-3:]], ids=cases.short)
@pytest.mark.sampled("minference*")
def test_a_policy_equals_its_masked_version(make_engine, deep, policy):  # noqa: F811
    engine = make_engine(deep, backend="triton", device=triton_device(), **cases.options(policy))
    check(engine, deep, policy, params=replace(PARAMS, max_tokens=3))
