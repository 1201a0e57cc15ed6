"""A GEMM problem's operands on the GPU, for the tuner and the benchmark."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import epilogues, formats
from ..core.config import parse_config
from ..core.epilogue import Kind
from ..core.problem import GemmProblem
from ..core.rounding import ceil_div
from . import baselines, tensors
from .baselines import Operands, check_torch
from .checks import Expected
from .gemm_case import GemmCase, GroupSpec, IndexSpec, Shape, inputs_of, output_order
from .gemm_operands import offsets_of
from .gemm_reference import expected_outputs
from .tensors import Fill, TensorSpec
from .timer import BENCHMARK, Call, Effort, set_count
from .views import View

SET_ALIGNMENT = 256
TORCH_BYTES = 16
"""PyTorch's grouped and FP8 GEMMs take only rows, and groups of K, that are multiples of this."""
GROUP_SKEW = 0.5
"""The deviation of the log of a group's share. The largest of 128 is about 3 times the mean."""
CHOICES = 4
"""How often a gather takes each row, as a token goes to several experts."""
TIMED_ACTIVATIONS = ("swiglu", "gelu_tanh_approx")
EXACT_ACTIVATIONS = ("reglu", "relu")


def uneven_offsets(total: int, groups: int, unit: int) -> tuple[int, ...]:
    """The same for the same sizes."""
    rng = random.Random(f"{total} {groups}")
    shares = list(itertools.accumulate(rng.lognormvariate(0, GROUP_SKEW) for _ in range(groups)))
    places = [x / shares[-1] * total / unit for x in shares[:-1]]
    return 0, *(min(total, unit * round(x)) for x in places), total


def timed_case(problem: GemmProblem) -> GemmCase:
    """The call that stands for a problem. It passes no input that is added, such as a bias.

    A general store means the optional outputs too; or with one output and an aligned N, fp32.
    """
    variant, epilogue, groups = problem.variant, problem.variant.fusion, None
    if epilogue.gated_weight and problem.n % 2:
        raise ValueError(f"N is {problem.n}; a gated epilogue needs an even number")
    if variant.varlen:
        total, unit = (problem.m, 1) if variant.varlen == "m" else (problem.k, TORCH_BYTES // 2)
        gather = IndexSpec() if problem.form_options["gather"] else None
        offsets = uneven_offsets(total, problem.batch, unit)
        groups = GroupSpec(offsets, gather=gather, source_rows=total)
    is_wide = not problem.plain_store and problem.n % 8 == 0 and len(epilogue.outputs) == 1
    inputs = [x for x in inputs_of(variant) if x.absent != 0 and x.kind is not Kind.SCALAR]
    outputs = [x for x in epilogue.outputs if not (x.optional and problem.plain_store)]
    out, is_apart = View(output_order(variant)), variant.takes_halves and variant.is_scaled
    halves = ("B",) * (variant.takes_halves and not is_apart)
    return GemmCase(
        variant=variant,
        m=problem.m,
        n=problem.n,
        k=problem.k,
        batch=(problem.batch,) if problem.batch > 1 and not groups else (),
        groups=groups,
        a=TensorSpec(View(variant.layout[0])),
        b=TensorSpec(View(variant.layout[1]), shared=problem.batch == 1),
        types=next(iter(variant.operands.type_pairs), None),
        inputs={x.name: TensorSpec(fp32=x.kind is Kind.COLUMN_VECTOR, shared=True) for x in inputs},
        outputs={x.name: TensorSpec(out, is_wide or x.kind is Kind.COLUMN_VECTOR) for x in outputs},
        activation=next((x for x in TIMED_ACTIVATIONS if x in (epilogue.activations or ())), None),
        concat_layout=halves + tuple(x.halves for x in outputs if x.halves),
        b_up="apart" if is_apart else None,
    )


class Stack(NamedTuple):
    """One of a call's tensors. Those of all the sets share a buffer."""

    shape: Shape
    view: View
    drawn_as: torch.dtype
    stored_as: torch.dtype

    def make(self, sets: int, fill: Fill) -> tuple[Tensor, ...]:
        pitch = ceil_div(math.prod(self.shape), SET_ALIGNMENT) * SET_ALIGNMENT
        flat = fill.into(torch.empty(sets * pitch, dtype=self.drawn_as, device=tensors.DEVICE))
        strides = pitch, *self.view.strides(self.shape)
        return flat.to(self.stored_as).as_strided((sets, *self.shape), strides).unbind()


def stacks_of(case: GemmCase) -> dict[str, Stack]:
    variant, found = case.variant, {}
    type_a, type_b = case.types or (variant.dtype, variant.dtype)
    for name, shape, spec, stored in (
        ("A", case.a_shape, case.a, variant.operands.a.types[type_a]),
        ("B", case.b_shape, case.b, variant.operands.b.types[type_b]),
    ):
        found[name] = Stack(shape, spec.view, spec.dtype(variant.dtype), getattr(torch, stored))
    if case.b_up:
        found["B"] = found["B_up"] = found["B"]._replace(shape=(*case.b_shape[:-1], case.n // 2))
    for name, given in {**case.outputs, **case.inputs}.items():
        assert isinstance(given, TensorSpec)
        shape, dtype = case.shape_of(variant.fusion.slot(name), given), given.dtype(variant.dtype)
        found[name] = Stack(shape, given.view, dtype, dtype)
    return found


def powers_of_two(*shape: int) -> Tensor:
    return Fill.POWERS_OF_TWO.into(torch.empty(shape, device=tensors.DEVICE))


class ExactCall(NamedTuple):
    """A call on small integers, with an activation whose results are exact."""

    case: GemmCase
    operands: Operands
    expected: dict[str, Expected]


class GemmTrial:
    """A `timer.Trial`."""

    def __init__(self, problem: GemmProblem, effort: Effort = BENCHMARK) -> None:
        self.problem, self.case = problem, timed_case(problem)
        self.stacks = stacks_of(self.case)
        sizes = (math.prod(x.shape) * min(2, x.stored_as.itemsize) for x in self.stacks.values())
        self.size_bytes = sum(sizes)
        self.estimate_us = 3 + max(problem.flops_in_16_bits / 650e6, self.size_bytes / 2.8e6)
        self.calls = effort.calls(self.estimate_us)

    @functools.cached_property
    def row_scales(self) -> tuple[Tensor, Tensor]:
        """A scale for each of A's rows, and for each of B's columns."""
        of_a, of_b, _ = self.problem.entries
        columns = self.stacks["B"].shape[-1]
        return powers_of_two(of_a, self.problem.m, 1), powers_of_two(of_b, 1, columns)

    @functools.cached_property
    def auxiliary(self) -> dict[str, Tensor]:
        """The offsets, indices and scales, which all the sets share."""
        problem, groups, found = self.problem, self.case.groups, {}
        if groups:
            found[f"cu_seqlens_{problem.variant.varlen}"] = offsets_of(groups)
        if groups and groups.gather:
            total = groups.source_rows
            index = [x // CHOICES for x in random.Random(total).sample(range(total), total)]
            found["A_idx"] = torch.tensor(index, dtype=groups.gather.dtype, device=tensors.DEVICE)
        if problem.variant.is_scaled:
            scale_a, scale_b = self.row_scales
            if (kind := problem.form_options["fp8"]) in ("blocks", "lines"):
                # They are laid out as `torch._scaled_mm` would want them.
                block = problem.variant.operands.b.scale_block or 1
                depth, width = ceil_div(problem.k, block), ceil_div(scale_b.shape[-1], block)
                scale_a = powers_of_two(len(scale_a), depth, problem.m).mT
                if kind == "blocks":
                    scale_b = powers_of_two(len(scale_b), width, depth).mT
                else:
                    scale_b = powers_of_two(len(scale_b), depth, problem.n)
            found |= {"scale_a": scale_a.squeeze(0), "scale_b": scale_b.squeeze(0)}
            found |= {"scale_up": 2 * found["scale_b"]} if self.case.b_up else {}
        return found

    def operands(self, sets: int, fill: Fill) -> list[Operands]:
        made = {name: x.make(sets, fill) for name, x in self.stacks.items()}
        return [{name: x[i] for name, x in made.items()} | self.auxiliary for i in range(sets)]

    @functools.cached_property
    def sets(self) -> list[Operands]:
        """Normal data: a card draws less power on zeros or small integers."""
        return self.operands(set_count(self.calls, self.size_bytes), Fill.NORMAL)

    @functools.cached_property
    def exact(self) -> ExactCall:
        held = self.problem.variant.fusion.activations or ()
        activation = next((x for x in EXACT_ACTIVATIONS if x in held), None)
        case, (operands,) = (
            replace(self.case, activation=activation),
            self.operands(1, Fill.INTEGERS),
        )
        # An epilogue runs in fp32, and so rounds as a kernel's does.
        dtype = torch.float32 if self.problem.epilogue else operands[epilogues.OUT.name].dtype
        expected = expected_outputs(case, operands, dtype, exact_activation=True)
        rounded = {k: x._replace(value=x.value.to(operands[k].dtype)) for k, x in expected.items()}
        return ExactCall(case, operands, rounded)

    def is_right(self, candidate: str | None, **options: Any) -> bool:
        case, operands, expected = self.exact.case, self.exact.operands, self.exact.expected
        for name in expected:
            operands[name].fill_(math.nan)
        config = parse_config(candidate) if candidate else None
        case.function(**operands, **case.settings, config=config, **options)
        return all(x.agrees(operands[name]).all() for name, x in expected.items())

    def ours(self, candidate: str | None, **options: Any) -> Call:
        sets, config = self.sets, parse_config(candidate) if candidate else None
        function = functools.partial(self.case.function, **self.case.settings, **options)
        return lambda i: function(**sets[i % len(sets)], config=config)

    def definition(self) -> Callable[[Operands], Any]:
        """The same work in PyTorch, as a function of one set. `torch.compile` takes it too."""
        variant = self.problem.variant
        varlen = variant.varlen
        ends = self.auxiliary[f"cu_seqlens_{varlen}"][1:] if varlen else None
        if variant.is_scaled:
            rows, cols = self.row_scales
            fast = variant.operands is formats.FP8_FAST
            return lambda x: baselines.scaled_gemm(x, rows, cols, ends, fast)
        epilogue = baselines.eager_epilogue(variant.fusion, self.case.activation)
        if varlen and ends is not None:
            return lambda x: epilogue(baselines.grouped_product(x, varlen, ends), x)
        return lambda x: epilogue(x["A"] @ x["B"], x)

    def baseline(self) -> Call:
        problem, variant = self.problem, self.problem.variant
        is_dense = variant.operands is formats.DENSE
        if is_dense and not problem.epilogue:
            return self.cublas()
        if variant.varlen:
            check_torch("groups")
        if not is_dense:  # the next larger sizes that PyTorch takes
            unit = TORCH_BYTES // 2 * variant.operands.a.per_word
            m, n, k = (ceil_div(x, unit) * unit for x in (problem.m, problem.n, problem.k))
            problem = problem._replace(m=m if variant.varlen == "k" else problem.m, n=n, k=k)
        trial = self if problem == self.problem else GemmTrial(problem)
        trial.calls = self.calls
        sets, function = trial.sets, trial.definition()
        return lambda i: function(sets[i % len(sets)])

    def cublas(self) -> Call:
        sets, product = self.sets, torch.mm if self.problem.batch == 1 else torch.bmm
        wider = {"out_dtype": torch.float32} if self.case.outputs["out"].fp32 else {}
        if wider:
            check_torch("an fp32 result")

        def call(i: int) -> None:
            x = sets[i % len(sets)]
            product(x["A"], x["B"], out=x["out"], **wider)

        return call

    def other_baselines(self) -> dict[str, Call]:
        """Other ways in which eager PyTorch is written. The benchmark counts the fastest."""
        variant = self.problem.variant
        if variant.fusion is not epilogues.GATED or variant.operands is not formats.DENSE:
            return {}
        sets = [(x["A"], *x["B"].chunk(2, -1)) for x in self.sets]
        return {"two GEMMs": lambda i: baselines.swiglu_apart(*sets[i % len(sets)])}
