"""The steps of a layer of experts, forward and backward. None waits for the host.

    forward    order the choices -> first GEMM, which gathers x -> second GEMM -> each token's sum
    backward   the GEMM through the activation, which gathers the result's gradient and yields the
               router's -> x's GEMM and each token's sum; and a GEMM for each weight

The second GEMM's result is never saved. A few tokens take the two kernels of `decode` forward.
A packed weight takes its format's GEMM forward. For a backward one, for very many rows, or if its
groups are permuted, it is unpacked into scratch, a few experts at a time.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...runtime.chain import Steps
from ..gemm import grouped_steps
from ..gemm.grouped_steps import Activated, ActivationGradients, ActivationSpec
from ..gemm.scaled_steps import Scaled
from ..packed.formats import BLOCK_FP8, WeightFormat, format_of
from ..routing import no_autocast
from .decode import decode_experts, is_decoding
from .layer_checks import check_layer
from .layer_fp8 import fp8_product, multiplies_in_fp8, quantized_weight
from .layer_spec import (
    BACKWARD,
    BY_TOKEN,
    END,
    GRADIENT,
    INNER,
    ORDER,
    SCALE,
    START,
    TOTAL,
    WEIGHTS,
    ExpertsPass,
    Sizes,
)
from .layer_unpacking import portions
from .order import Order, order_by_expert
from .sums import choice_gradients, group_sums, sum_choices

Tensors = dict[str, Tensor]


def chained(steps: Steps, tensors: Tensors, call: ExpertsPass) -> Tensors:
    check_layer(tensors, call.options)
    for name in (x for x in WEIGHTS if x + SCALE in tensors):
        format_of(tensors[name]).check_device(steps.place)
    kind = Backward if call.kind in (INNER, BACKWARD) else Forward
    with no_autocast():
        return kind(steps, tensors, call).results()


class Layer:
    """What the two directions share. Its tensors have a row for each token."""

    def __init__(self, steps: Steps, given: Tensors, call: ExpertsPass) -> None:
        self.steps, self.given, self.call, self.options = steps, given, call, call.options
        self.sizes, self.dtype = Sizes.of(given), given["x"].dtype
        self.in_fp8 = multiplies_in_fp8(steps, self.options, self.sizes)
        self.tensors = {
            name: x.view(self.sizes.tokens, -1) if name in BY_TOKEN else x
            for name, x in given.items()
        }

    def activation(self, halves: tuple[str, ...]) -> ActivationSpec:
        """`halves` holds unless gate and up are interleaved."""
        is_interleaved = not (self.options.concat_layout or "weight_up" in self.tensors)
        return ActivationSpec(
            self.options.activation, self.options.limit, () if is_interleaved else halves
        )

    def order(self) -> Order:
        """The saved one, or else a new one."""
        tensors = self.tensors
        if "offsets" in tensors:
            return Order(*(tensors[name] for name in Order._fields))
        index, weights = tensors["top_k_index"], tensors["top_k_weights"]
        return order_by_expert(self.steps, index, weights, self.sizes.experts)

    def portions(self, order: Order, *names: str) -> Iterator[Tensors]:
        return portions(self.steps, self.tensors, order.offsets, names)

    def packed(self, name: str) -> Scaled:
        """As a GEMM's second operand."""
        if name + SCALE not in self.tensors:
            return quantized_weight(self.steps, self.tensors[name].mT)
        return Scaled(self.tensors[name], self.tensors[name + SCALE]).transposed()

    def shared_format(self, *names: str) -> WeightFormat | None:
        """Of those of these weights that are present, if all are packed alike and stay so."""
        tensors = self.tensors
        kinds = {x + SCALE in tensors and format_of(tensors[x]) for x in names if x in tensors}
        if kinds == {False}:
            return BLOCK_FP8 if self.in_fp8 else None
        if len(kinds) > 1 or any(x + ORDER in tensors for x in names) or not (kind := kinds.pop()):
            return None
        weights = [Scaled(tensors[x], tensors[x + SCALE]) for x in names if x in tensors]
        return None if kind.unpacks(self.steps, self.sizes.rows, weights, self.dtype) else kind

    def first_gemm(self, order: Order, store_preact: bool) -> Activated:
        has_up = "weight_up" in self.tensors
        activation = self.activation(("bias",) if has_up else ("B", "bias"))
        if self.options.alpha == 1 and (kind := self.shared_format("weight1", "weight_up")):
            return kind.activated(
                self.steps,
                kind.operand(self.steps, self.tensors["x"], order.tokens),
                self.packed("weight1"),
                activation,
                weight_up=self.packed("weight_up") if has_up else None,
                bias=self.tensors.get("bias1"),
                dtype=self.dtype,
                offsets=order.offsets,
                store_preact=store_preact,
            )
        found = None
        for own in self.portions(order, "weight1", "weight_up"):
            found = grouped_steps.activated(
                self.steps,
                self.tensors["x"],
                own["weight1"].mT,
                own["offsets"],
                order.tokens,
                activation,
                weight_up=own["weight_up"].mT if has_up else None,
                bias=own.get("bias1"),
                alpha=self.options.alpha,
                store_preact=store_preact,
                into=found,
            )
        assert found is not None
        return found


class Forward(Layer):
    def results(self) -> Tensors:
        found = self.decoded() if is_decoding(self.steps, self.tensors) else self.grouped()
        if "out" in found:
            found["out"] = found["out"].view(self.given["x"].shape)
        return {name: found[name] for name in self.call.results}

    def decoded(self) -> Tensors:
        """These kernels make no use of a start: the end runs them again."""
        found = decode_experts(self.steps, self.tensors, self.options, self.call.saves)
        if self.call.kind == START:
            found["postact"] = self.steps.empty((self.sizes.rows, self.sizes.width), self.dtype)
        return found | self.order()._asdict() if self.call.saves else found

    def grouped(self) -> Tensors:
        order, found = self.order(), dict(self.tensors)
        if self.call.kind != END:
            found |= order._asdict() | self.first_gemm(order, self.call.saves)._asdict()
        if self.call.kind != START:
            found["out"] = self.summed(order, found["postact"])
        return found

    def summed(self, order: Order, postact: Tensor) -> Tensor:
        steps, tensors, plus = self.steps, self.tensors, self.tensors.get("plus")
        offsets, bias = order.offsets, tensors.get("bias2")
        if kind := self.shared_format("weight2"):
            operand, weight = kind.operand(steps, postact), self.packed("weight2")
            rows = kind.product(
                steps, operand, weight, bias=bias, dtype=self.dtype, offsets=offsets
            )
        else:
            rows = steps.empty((self.sizes.rows, self.sizes.hidden), self.dtype)
            for own in self.portions(order, "weight2"):
                operands = postact, own["weight2"].mT, own["offsets"]
                grouped_steps.product(steps, *operands, bias=own.get("bias2"), out=rows)
        dtype = self.dtype if plus is None else plus.dtype
        return sum_choices(self.steps, rows, order.rows, tensors["top_k_weights"], plus, dtype)


class Backward(Layer):
    """A plan's results all exist from its start. So until a weight's gradient is written, its
    memory holds rows that would otherwise take scratch."""

    def __init__(self, steps: Steps, given: Tensors, call: ExpertsPass) -> None:
        super().__init__(steps, given, call)
        self.dout, self.by_expert = self.tensors[GRADIENT + "out"], self.order()
        weights = (name for name in WEIGHTS if GRADIENT + name in call.results)
        self.found = {name: gradient_like(steps.empty, call, given, name) for name in weights}
        """The gradients so far, by input."""

    def results(self) -> Tensors:
        if self.call.kind == INNER:
            found = self.inner_gradients(self.tensors["preact"], None)._asdict()
            found[GRADIENT + "top_k_weights"] = self.found.get("top_k_weights")
            return {name: found[name] for name in self.call.results}
        if self.call.needs_inner_gradient:
            self.through_activation()
        elif "d_preact" in self.tensors:
            self.for_first_layer(self.tensors["d_preact"])
        elif "scaled_postact" in self.tensors:
            self.for_weight("weight2", self.dout, self.tensors["scaled_postact"])
        if "bias2" in self.call.wanted:
            order, dtype = self.by_expert, self.tensors["bias2"].dtype
            self.found["bias2"] = group_sums(
                self.steps, self.dout, order.offsets, order.tokens, order.scales, dtype
            )
        return {name: self.found[name.removeprefix(GRADIENT)] for name in self.call.results}

    def through_activation(self) -> None:
        preact = self.tensors["preact"] if self.call.saves else self.recomputed()
        borrowed = self.borrow("weight2", preact.shape, self.dtype)
        inner = self.inner_gradients(preact, borrowed)
        if borrowed is None:  # the activations then die before x's rows are made
            self.for_weight("weight2", self.dout, inner.scaled_postact)
        self.for_first_layer(inner.d_preact)
        if borrowed is not None:
            self.for_weight("weight2", self.dout, inner.scaled_postact)

    def inner_gradients(self, preact: Tensor, d_preact: Tensor | None) -> ActivationGradients:
        order, inner = self.by_expert, None
        for own in self.portions(order, "weight2"):
            inner = grouped_steps.activation_gradients(
                self.steps,
                self.dout,
                own["weight2"],
                own["offsets"],
                order.tokens,
                self.activation(("out",)),
                preact=preact,
                scales=order.scales,
                needs_d_scales="top_k_weights" in self.call.wanted,
                out=d_preact,
                into=inner,
            )
        assert inner is not None
        if inner.d_scales is not None:
            self.for_router(inner.d_scales)
        return inner

    def recomputed(self) -> Tensor:
        """The pre-activation, by the kernel that the forward pass ran."""
        if is_decoding(self.steps, self.tensors):
            return decode_experts(self.steps, self.tensors, self.options, True)["preact"]
        preact = self.first_gemm(self.by_expert, True).preact
        assert preact is not None
        return preact

    def borrow(self, weight: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """The start of a weight's unwritten gradient, if there is one with room."""
        gradient, count = self.found.get(weight), math.prod(shape)
        if gradient is None or gradient.nbytes < count * dtype.itemsize:
            return None
        elements = -(-count * dtype.itemsize // gradient.itemsize)
        return gradient.as_strided((elements,), (1,)).view(dtype)[:count].view(shape)

    def for_router(self, d_scales: Tensor) -> None:
        tensors, weights = self.tensors, self.given["top_k_weights"]
        self.found["top_k_weights"] = choice_gradients(
            self.steps,
            d_scales,
            self.by_expert.rows,
            weights.dtype,
            dout=self.dout,
            bias2=tensors.get("bias2"),
            top_k_index=tensors["top_k_index"],
        ).view(weights.shape)

    def for_first_layer(self, d_preact: Tensor) -> None:
        names: list[str] = [name for name in ("weight1", "weight_up") if name in self.tensors]
        parts = dict(zip(names, d_preact.tensor_split(len(names), 1), strict=True))
        if "x" in self.call.wanted:
            self.for_input(parts)
        for name, part in parts.items():
            self.for_weight(name, self.tensors["x"], part)
        if "bias1" in self.call.wanted:
            offsets, dtype = self.by_expert.offsets, self.tensors["bias1"].dtype
            self.found["bias1"] = group_sums(self.steps, d_preact, offsets, None, None, dtype)

    def for_input(self, parts: Tensors) -> None:
        """With `weight_up`, the gate's share stays in fp32 until up's is added."""
        order, shape = self.by_expert, (self.sizes.rows, self.sizes.hidden)
        dtype = self.dtype if len(parts) == 1 else torch.float32
        if (rows := self.borrow("weight1", shape, dtype)) is None:
            rows = self.steps.empty(shape, dtype)
        for name, part in parts.items():
            addend, alpha = rows if name == "weight_up" else None, self.options.alpha
            for own in self.portions(order, name):
                operands = self.steps, part, own[name], own["offsets"]
                if self.in_fp8 and name + SCALE not in self.tensors:
                    fp8_product(*operands, C=addend, out=rows)
                else:
                    grouped_steps.product(*operands, C=addend, alpha=alpha, out=rows)
        total = sum_choices(self.steps, rows, order.rows, None, None, self.dtype)
        self.found["x"] = total.view(self.given["x"].shape)

    def for_weight(self, name: str, by_token: Tensor, by_row: Tensor) -> None:
        if name not in self.call.wanted:
            return
        out = self.found[name] if name in self.found else self.tensors[TOTAL + name]
        grouped_steps.weight_gradient(
            self.steps,
            by_token,
            by_row,
            self.by_expert.offsets,
            self.by_expert.tokens,
            out=out if name == "weight2" else out.mT,
            alpha=1.0 if name == "weight2" else self.options.alpha,
            accumulate=name not in self.found,
        )


def gradient_like(
    empty: Callable[..., Tensor], call: ExpertsPass, tensors: Mapping[str, Tensor], name: str
) -> Tensor:
    """A weight's lies in that weight's order: autograd would copy one in any other."""
    x = tensors[name]
    if name not in WEIGHTS:
        return empty(x.shape, x.dtype)
    strides = x.stride()  # one of 0 counts as the greatest
    outermost_first = sorted(range(3), key=lambda dim: (bool(strides[dim]), -strides[dim]))
    dtype = torch.float32 if name in call.wide else x.dtype
    dense = empty([x.shape[dim] for dim in outermost_first], dtype)
    return dense.permute([outermost_first.index(dim) for dim in range(3)])
