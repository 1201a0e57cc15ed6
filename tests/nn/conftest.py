import pytest
import torch
from support.patching import count_calls


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    return count_calls(monkeypatch)
