"""The fused, grouped and FP8 GEMMs behind one face, so that one test serves them all."""

from typing import NamedTuple

import pytest
import torch

from quack_aot import gemm_act, gemm_add, gemm_dact, gemm_scaled
from quack_aot.core.archs import DEFAULT_ARCH

from . import packs
from .groups import offsets_of, random_index
from .layers import GATED, activate, interleave
from .operands import DENSE, UNTOUCHED, View, assert_exact, poison_free_blocks

GROUPS = 3


class Form(NamedTuple):
    function: object
    activation: str | None = None
    """One whose results are exact."""
    cut: str | None = None
    gathers: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        fused = {gemm_act: ("preact_out", "postact_out"), gemm_dact: ("dx_out", "postact_out")}
        return fused.get(self.function, ("out",))

    def arguments(self, make, m, n, k, batch=(), dtype=torch.bfloat16):
        """Every input that it takes, each in the kernels' layout. The middle group is empty."""
        width = n * (1 + (self.activation in GATED))
        result, call = (*((GROUPS,) if self.cut == "k" else batch), m, width), {}
        orders = "tn" if self.cut == "k" else "nn" if self.function is gemm_dact else "nt"
        of_b = (*((GROUPS,) if self.cut == "m" else batch), k, n)
        operands = {"A": ((*batch, m, k), orders[0]), "B": (of_b, orders[1])}
        if self.function is gemm_act and self.activation in GATED:
            operands["B_up"] = operands["B"]
        for name, (shape, order) in operands.items():
            call[name] = make.ints(*shape, dtype=dtype, view=View(order))
        if self.cut:
            total = m if self.cut == "m" else k
            sizes = total // 3, 0, total - total // 3
            call[f"cu_seqlens_{self.cut}"] = offsets_of(make, sizes)
        if self.gathers:
            call["A_idx"] = random_index(make, total, max(1, total))
        if self.function is gemm_dact:
            return call | {"PreAct": make.ints(*result, dtype=dtype)}
        call["bias"] = make.ints(width, dtype=dtype)
        if self.function is not gemm_scaled:
            return call | {"C": make.ints(*result, dtype=dtype), "alpha": make.scalar(2)}
        for name, shape in (("a", (*batch, m, 1)), ("b", (*of_b[:-2], 1, n))):
            call[f"scale_{name}"] = make.ints(*shape, dtype=torch.float32).clamp_(min=0.5)
            x = call[name.upper()]
            narrow = x._base.to(torch.float8_e4m3fn)
            call[name.upper()] = narrow.as_strided(x.shape, x.stride(), x.storage_offset())
        return call

    def run(self, call, **options):
        named = {"activation": self.activation} if self.activation else {}
        results = self.function(**call, **named, **options)
        return results if isinstance(results, tuple) else (results,)

    def expected(self, call):
        """In float64. It is differentiable, but for `gemm_dact`."""
        a, b = (call[x].double() * call.get(f"scale_{x.lower()}", 1) for x in "AB")
        b = interleave(b, call["B_up"].double()) if "B_up" in call else b
        if self.gathers:
            a = a.index_select(int(self.cut == "k"), call["A_idx"])
        ends = call[f"cu_seqlens_{self.cut}"].tolist() if self.cut else []
        spans = list(map(slice, ends, ends[1:]))
        if self.cut == "m":
            sums = torch.cat([a[x] @ b[i] for i, x in enumerate(spans)])
        else:
            sums = torch.stack([a[:, x] @ b[x] for x in spans]) if self.cut else a @ b
        if self.function is gemm_dact:
            pre = call["PreAct"].double().requires_grad_()
            post = activate(self.activation, pre)
            return torch.autograd.grad(post, pre, sums)[0], post.detach()
        value = call.get("alpha", 1) * sums + call["bias"].double()
        value = value + call["C"].double() if "C" in call else value
        return (value, activate(self.activation, value)) if self.activation else (value,)

    def compare(self, found, call):
        for x, y in zip(found, self.expected(call), strict=True):
            assert x.shape == y.shape
            assert_exact(x, y)

    def guarded(self, make, call, view=DENSE):
        """The call with outputs of its own, which `check` looks around."""
        results = zip(self.outputs, self.expected(call), strict=True)
        return call | {name: make.out(*x.shape, view=view) for name, x in results}

    def check(self, call, **options):
        poison_free_blocks(self.expected(call)[0], torch.bfloat16)
        self.compare(self.run(call, **options), call)
        for out in (call[x] for x in self.outputs if x in call):
            assert (out.fill_(UNTOUCHED)._base == UNTOUCHED).all(), "a guard band was written"
            out.fill_(torch.nan)


FORMS = {
    "act": Form(gemm_act, "relu"),
    "gated": Form(gemm_act, "reglu"),
    "dact": Form(gemm_dact, "relu"),
    "dgated": Form(gemm_dact, "reglu"),
}
if packs.ARCH == DEFAULT_ARCH:
    FORMS |= {
        "groups of M": Form(gemm_add, cut="m"),
        "groups of K": Form(gemm_add, cut="k"),
        "gathered groups of M": Form(gemm_add, cut="m", gathers=True),
        "gathered groups of K": Form(gemm_add, cut="k", gathers=True),
        "gated groups of M": Form(gemm_act, "reglu", "m"),
        "dgated groups of M": Form(gemm_dact, "reglu", "m"),
        "gated groups of K": Form(gemm_act, "reglu", "k"),
        "fp8": Form(gemm_scaled),
        "fp8 groups": Form(gemm_scaled, cut="m"),
    }


def forms_where(condition):
    chosen = {name: x for name, x in FORMS.items() if condition(x)}
    return pytest.mark.parametrize("form", chosen.values(), ids=chosen)


each_form = forms_where(lambda x: True)


def moved(x, view):
    """A copy that lies otherwise. Around it is NaN, or for integers, -1."""
    size = view.extent(x.shape) + 128
    buffer = torch.full((size * x.itemsize,), 0xFF, dtype=torch.uint8, device=x.device)
    return (
        buffer.view(x.dtype).as_strided(x.shape, view.strides(x.shape), 64 + view.offset).copy_(x)
    )
