"""How we start Ray, checked on a stand-in for it. test_ray.py checks the real one, if installed."""

import importlib
import os
import runpy
import site
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import nanoserve

OURS = ("nanoserve.ray_data", "nanoserve.ray_data.cluster")


@pytest.fixture
def ray(monkeypatch, tmp_path):
    """Like Ray, it starts itself when a dataset is made. `starts` has what each start saw."""
    ray = MagicMock(starts=[])
    constants = ray._private.ray_constants

    def init(**options):
        seen = SimpleNamespace(options=options, variables=dict(os.environ), home=Path.home())
        seen.clusters_enabled = constants.ENABLE_RAY_CLUSTER
        ray.starts.append(seen)

    def from_items(_):
        if not ray.starts:
            init()
        return MagicMock()

    constants.ENABLE_RAY_CLUSTER = True
    ray.init.side_effect, ray.data.from_items = init, from_items
    ray.is_initialized = lambda: bool(ray.starts)
    ray._private.services.get_ray_address_from_environment.return_value = None
    modules = {"ray": ray, "ray.data": ray.data, "ray._private": ray._private}
    for name, module in {**modules, "pyarrow": MagicMock()}.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in OURS:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(vars(nanoserve), "ray_data", None)  # so that the import's is undone
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    importlib.import_module(OURS[0])
    yield ray
    for name in OURS:
        del sys.modules[name]


def run_example():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_batch.py"))


STARTERS = {
    "start_ray": lambda: nanoserve.ray_data.start_ray(),
    "generate": lambda: nanoserve.ray_data.generate(MagicMock(), "model"),
    "the example": run_example,
}


@pytest.mark.parametrize("starter", STARTERS.values(), ids=STARTERS)
def test_a_local_ray_gets_the_settings_that_keep_it_on_the_machine(ray, starter):
    starter()
    (seen,) = ray.starts
    assert (seen.home / "ray_bootstrap_config.yaml").read_text() == "provider: {type: local}\n"
    assert seen.variables["RAY_USAGE_STATS_ENABLED"] == "0"
    assert seen.variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0" and not seen.clusters_enabled
    options = {
        "address": "local",
        "_node_ip_address": "127.0.0.1",
        "include_dashboard": False,
        "resources": {"TPU": 0},
    }
    assert {name: seen.options[name] for name in options} == options


def test_actors_keep_the_users_home_and_packages(ray):
    nanoserve.ray_data.start_ray()
    (seen,) = ray.starts
    home, token = map(Path, seen.options["runtime_env"]["env_vars"].values())
    assert home == Path.home()
    assert token.parts[-2:] == (".ray", "auth_token")  # in the stand-in, where Ray writes it
    assert (token.parents[1] / "ray_bootstrap_config.yaml").exists()
    assert seen.home != Path.home() and seen.variables["PYTHONUSERBASE"] == site.getuserbase()


def test_the_callers_settings_come_back_even_if_ray_fails(ray):
    before, ray.init.side_effect = dict(os.environ), RuntimeError("no room")
    with pytest.raises(RuntimeError, match="no room"):
        nanoserve.ray_data.start_ray()
    assert dict(os.environ) == before and ray._private.ray_constants.ENABLE_RAY_CLUSTER


def test_the_users_cluster_is_joined_with_rays_own_settings(ray):
    ray._private.services.get_ray_address_from_environment.return_value = "head.invalid:6379"
    nanoserve.ray_data.start_ray()
    (seen,) = ray.starts
    assert seen.options == {"num_cpus": None, "num_gpus": None}
    assert seen.variables == dict(os.environ) and seen.clusters_enabled
