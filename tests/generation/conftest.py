import pytest
from support.operands import Operands
from torch.nn.attention import SDPBackend, sdpa_kernel


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def make(request):
    """An interpreted step takes a second. By default only `test_launches.py` runs some."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return Operands("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def calls(make, monkeypatch):
    from support.generation import Calls  # noqa: PLC0415  (it needs transformers)

    return Calls(monkeypatch)


@pytest.fixture(autouse=True)
def no_cudnn_attention():
    """It builds a plan for each length of the cache, which takes longer than these tests do."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield
