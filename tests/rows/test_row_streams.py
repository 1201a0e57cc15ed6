"""Row kernels in graphs, on streams, and after a kernel that has not ended."""

import pytest
import torch
from support.layers import leaf, results
from support.operands import only_on_cuda, slow_copy
from support.row_ops import assert_rounded, each_op, targets

from quack_aot import cross_entropy, layernorm, rmsnorm, softmax

pytestmark = only_on_cuda


@each_op
@pytest.mark.parametrize("n", [768, 50_257])
def test_a_replayed_graph_reads_the_new_inputs(make, op, n):
    tensors = [x.detach() for x in op.tensors(make, make.normal(9, n))]
    op.ours(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [op.ours(*tensors) for _ in range(3)]
    for x in tensors:
        x.copy_(make.normal(*x.shape))
    graph.replay()
    assert all(torch.equal(out, op.ours(*tensors)) for out in outs)


@each_op
def test_a_replayed_backward_pass_reads_the_new_inputs(make, op):
    tensors = [x.detach() for x in op.tensors(make, make.normal(9, 769))]

    def gradients():
        leaves = [leaf(x) for x in tensors]
        out = op.ours(*leaves)
        return torch.autograd.grad(out, leaves, out.detach())

    gradients()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gradients()
    for x in tensors:
        x.copy_(make.normal(*x.shape))
    graph.replay()
    assert all(map(torch.equal, found, gradients()))


READERS = {
    "x of a norm": lambda late, x, target: layernorm(late),
    "weight": lambda late, x, target: rmsnorm(x, late[-1]),
    "bias": lambda late, x, target: layernorm(x, None, late[-1]),
    "residual": lambda late, x, target: rmsnorm(x, residual=late),
    "x of softmax": lambda late, x, target: softmax(late),
    "dy": lambda late, x, target: torch.ops.quack_aot.softmax_backward(x, late),
    "logits": lambda late, x, target: cross_entropy(late, target),
    "class weights": lambda late, x, target: cross_entropy(
        x, target, weight=late[-1], reduction="none"
    ),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_what_the_previous_kernel_writes_last_is_read(make, read):
    late, x = make.out(256, 256), make.normal(256, 256)
    (produce, values), target = slow_copy(make, late), targets(x)
    expected = read(values, x, target)
    for _ in range(2):  # the first round makes the plans, so the second's launches are close
        late.fill_(torch.nan)
        produce()
        assert torch.equal(read(late, x, target), expected)


def test_targets_that_the_previous_kernel_writes_late(make):
    """As a 16-bit value, class 16256 is 1.0."""
    words, x = make.out(1, 8), make.normal(2, 16_257)
    write, _ = slow_copy(make, words, torch.tensor([[1, 0, 0, 0] * 2]))
    target = words[0].view(torch.int64)
    for _ in range(3):
        words.zero_()
        write()
        found = cross_entropy(x, target, reduction="none")
        assert target.tolist() == [16_256] * 2
        assert_rounded(found, -x.double().log_softmax(-1)[:, -1])


@each_op
def test_two_streams_share_no_scratch(make, op):
    streams = [torch.cuda.Stream() for _ in range(2)]
    calls = [op.tensors(make, make.normal(40, 20_000)) for _ in streams]
    expected, found = [results(op.ours, x) for x in calls], []
    torch.cuda.synchronize()
    for i in range(200):
        with torch.cuda.stream(streams[i % 2]):
            found.append(results(op.ours, [x.detach().requires_grad_() for x in calls[i % 2]]))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, x, expected[i % 2])) for i, x in enumerate(found))
