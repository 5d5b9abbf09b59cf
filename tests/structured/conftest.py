import pytest

from nanoserve import Engine
from tests.server.serving import OPTIONS
from tests.structured import models


@pytest.fixture(scope="package")
def marked(tiny, tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("marked"), tiny)


@pytest.fixture(scope="package")
def engine(marked):
    with Engine(marked, **OPTIONS, num_blocks=4000) as engine:
        yield engine
