"""Starts a local Ray that contacts nothing outside the machine.

Left to itself, a new Ray asks the clouds' metadata servers where it runs, even with usage reports
off. It has no switch for that, but it does not ask if a file in the home folder names its provider.
So Ray's own processes get a stand-in for the home folder, and the user's is left as it is.
"""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants, services

_HOME = "USERPROFILE" if os.name == "nt" else "HOME"


def start_ray(*, num_cpus: int | None = None, num_gpus: int | None = None) -> None:
    """Call this in place of `ray.init()`, and before making a dataset, which would call that.

    Like `ray.init()`, it joins the cluster of `RAY_ADDRESS` or `ray start` if there is one. It does
    nothing if this process is connected already.
    """
    if ray.is_initialized():
        return
    if services.get_ray_address_from_environment(None, None) not in (None, "local"):
        ray.init(num_cpus=num_cpus, num_gpus=num_gpus)
        return
    # Actors need the real home folder, which holds downloaded models and credentials.
    actor_variables = {_HOME: os.path.expanduser("~")}
    # Ray Data collects usage in this process and later on, and asks a local Prometheus for it.
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")
    with _local_settings() as home:
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:  # Ray writes its token to the stand-in
            actor_variables["RAY_AUTH_TOKEN_PATH"] = os.path.join(home, ".ray", "auth_token")
        ray.init(
            address="local",
            num_cpus=num_cpus,
            num_gpus=num_gpus,
            resources={"TPU": 0},  # if Ray finds a TPU, it asks a metadata server about it
            include_dashboard=False,
            runtime_env={"env_vars": actor_variables},
            _node_ip_address="127.0.0.1",
        )


@contextmanager
def _local_settings() -> Iterator[str]:
    """Settings for the processes that Ray starts meanwhile. It yields their home folder."""
    # The folder is never removed: Ray reads the file in the background, and asks if it is gone.
    home = tempfile.mkdtemp(prefix="nanoserve-ray-")
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", "utf-8")
    variables = {
        _HOME: home,
        "PYTHONUSERBASE": site.getuserbase(),  # or packages from `pip install --user` are lost
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this works on Linux too. Without it, Ray replaces 127.0.0.1 with the
        # address that it would use to reach a public DNS server, and listens there.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    before = {name: os.environ[name] for name in variables if name in os.environ}
    clusters_enabled = ray_constants.ENABLE_RAY_CLUSTER
    try:
        os.environ.update(variables)
        ray_constants.ENABLE_RAY_CLUSTER = False  # this process read the variable at import
        yield home
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = clusters_enabled
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
