import shutil

import pytest


def _checkpoints():
    """This file may be read before tests/conftest.py has set the variables that Triton reads."""
    from tests.pooling import checkpoints

    return checkpoints


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A tiny BERT with mean pooling. Do not change it."""
    return _checkpoints().save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def embedder_copy(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "embedder")


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    return _checkpoints().save_encoder(tmp_path_factory.mktemp("cross"), labels=1)


@pytest.fixture(scope="session")
def embedding_decoder(tmp_path_factory):
    return _checkpoints().save_embedding_decoder(tmp_path_factory.mktemp("last_token"))
