"""Comparing an op or a layer, and its gradients, with plain PyTorch in float64."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from .operands import Operands

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROUNDINGS = 4
"""How many of bf16's roundings a chain of GEMMs may be off by, relative to its result's norm."""


@pytest.fixture(params=DEVICES)
def real(request):
    """Operands on the CPU and on the GPU, with no emulation."""
    return Operands(request.param)


@pytest.fixture
def compiled():
    """`torch.compile` of a whole graph, with nothing cached. A recompilation is an error."""
    from torch._inductor import config  # noqa: PLC0415  (seconds, which other tests are spared)

    def compile_whole(function, backend="aot_eager", **options):
        return torch.compile(function, fullgraph=True, backend=backend, **options)

    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        torch._functorch.config.patch(enable_autograd_cache=False),
        config.patch(fx_graph_cache=False, compile_threads=1),
    ):
        yield compile_whole
    torch.compiler.reset()


def oai(gate, up, limit):
    """A gradient passes at the limit itself, on which PyTorch's releases disagree."""
    gate = gate.where(gate <= limit, gate.clamp(max=limit))
    up = up.where(up.abs() <= limit, up.clamp(-limit, limit))
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


PLAIN = {
    None: lambda x: x * 1,
    "relu": F.relu,
    "relu_sq": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh_approx": lambda x: F.gelu(x, approximate="tanh"),
}
GATED = {
    "swiglu": lambda gate, up, _: F.silu(gate) * up,
    "swiglu_oai": oai,
    "geglu": lambda gate, up, _: F.gelu(gate, approximate="tanh") * up,
    "reglu": lambda gate, up, _: F.relu(gate) * up,
    "glu": lambda gate, up, _: torch.sigmoid(gate) * up,
}


def activate(name, pre, limit=None):
    if name in PLAIN:
        return PLAIN[name](pre)
    return GATED[name](pre[..., ::2], pre[..., 1::2], limit or torch.inf)


def interleave(gate, up):
    return torch.stack((gate, up), -1).flatten(-2)


def leaf(x):
    return x.detach().requires_grad_()


def wide(x):
    return None if x is None else x.detach().double().requires_grad_(x.requires_grad)


def assert_near(found, expected):
    assert found.shape == expected.shape
    error = (found.double() - expected.double()).norm()
    assert error <= ROUNDINGS * 2**-9 * expected.double().norm(), (error, expected.norm())


def results(function, tensors):
    """The outputs, then the gradients of a fixed weighting of them, which are small integers."""
    outs = function(*tensors)
    outs = [x for x in (outs if isinstance(outs, tuple) else [outs]) if x is not None]
    inputs = [x for x in tensors if x is not None and x.requires_grad]
    if not inputs:
        return outs
    weights = [
        Operands(x.device.type).ints(*x.shape, dtype=torch.float32).to(x.dtype) for x in outs
    ]
    grads = torch.autograd.grad(outs, inputs, weights)
    assert [x.dtype for x in grads] == [x.dtype for x in inputs]
    return [x.detach() for x in (*outs, *grads)]


def compare(function, definition, tensors, same=assert_near):
    found, expected = results(function, tensors), results(definition, [wide(x) for x in tensors])
    for x, y in zip(found, expected, strict=True):
        same(x, y)
    return found


def penalty_gradient(function):
    """A function whose gradients are second derivatives of this one."""

    def first_derivative(x, *others):
        out = function(x, *others)
        return torch.autograd.grad(out, x, torch.ones_like(out), create_graph=True)

    return first_derivative


class Seen(TorchDispatchMode):
    """Lists the names of the `quack_aot::` operators that run inside it."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "quack_aot":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


class Peak(TorchDispatchMode):
    """The most bytes that the results of operators held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            tensors = result if isinstance(result, tuple) else [result]
            self.live.update(x.untyped_storage() for x in tensors if x is not None)
            self.bytes = max(self.bytes, sum(x.nbytes() for x in self.live))
        return result
