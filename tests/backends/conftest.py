import pytest
import torch

from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig


@pytest.fixture
def integers():
    """The `cpu` back end, with its default arithmetic."""
    torch.manual_seed(0)
    backend = select_backend(EngineConfig(backend="cpu"))
    with backend.running():
        yield backend
