import pytest
import torch
from support.patching import count_calls


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    return count_calls(monkeypatch)


@pytest.fixture
def passes(monkeypatch):
    from support.decoders import count_passes  # noqa: PLC0415  (it needs transformers)

    return count_passes(monkeypatch)


@pytest.fixture(autouse=True)
def no_cudnn_attention():
    """It builds a plan for each new shape, which takes longer than these tests do."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(enabled)


@pytest.fixture
def served(monkeypatch):
    from support.sparse_models import count_experts  # noqa: PLC0415  (it needs transformers)

    return count_experts(monkeypatch)


@pytest.fixture
def no_decode_path(monkeypatch):
    """A step on one token then runs the two halves, as where the decode kernels do not take it."""
    monkeypatch.setattr("quack_aot.patching.generation.layer.MAX_SEQUENCES", 0)
