import pytest

from tests.lora import adapters


@pytest.fixture(scope="session")
def loras(tiny, tmp_path_factory):
    """Three adapters of the tiny model, which differ in rank and in the layers that they change."""
    kinds = [{}, {"r": 16, "target_modules": ["v_proj", "gate_proj"]}, {"r": 3}]
    folder = tmp_path_factory.mktemp("loras")
    return [adapters.save(tiny, folder / str(i), i, **own)[0] for i, own in enumerate(kinds)]
