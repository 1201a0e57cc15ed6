"""Checking a GEMM's options and tensors against its epilogue and its operands' formats."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from ...core import formats
from ...core.activations import takes_limit
from ...core.config import GemmConfig, SplitKMode
from ...core.epilogue import Epilogue, Kind, Output, Slot
from ...core.formats import Form
from ...planning.gemm.call import MAX_SIZE, Request, Scalar
from ...planning.gemm.fp8 import takes
from ...planning.gemm.groups import GROUPING, count_groups, offsets_name
from ...planning.gemm.normalise import CheckedGemm, Signature
from ...planning.gemm.scales import scales_of
from ...planning.launch import slots_for
from ...planning.tensors import Layout, type_name
from ...runtime.collectives import expects_collectives
from ..arguments import DTYPE_NAMES
from ..overlap import overlaps_itself

MODES = tuple(SplitKMode)
Layouts = Mapping[str, Layout]
Options = Mapping[str, Any]
"""A call's arguments that are neither tensors nor scalars. One that is left out is None."""
Shape = tuple[Any, ...]


def request_of(options: Options, invariant: bool | None = None) -> Request:
    """Raises for a wrong one.

    A call that is being planned gives `invariant`, and gets the scheduler that its process needs.
    Without it the request is the caller's alone, which is what a traced graph keeps.
    """
    config, split_k = options.get("config"), options.get("split_k")
    mode = options.get("split_k_mode", SplitKMode.SERIAL)
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config must be a GemmConfig, got {config!r}")
    if split_k is not None and not (type(split_k) is int and 0 < split_k < 2**31):
        raise ValueError(f"split_k must be a positive int or None, got {split_k!r}")
    if mode not in MODES:
        raise ValueError(f"split_k_mode must be a SplitKMode, got {mode!r}")
    if invariant and (split_k or 1) > 1:
        raise ValueError(f"split_k is {split_k}, but K is not split inside batch_invariant()")
    dynamic = options.get("dynamic_scheduler") or (invariant is not None and expects_collectives())
    fast = options.get("use_fast_accum", False)
    if type(fast) is not bool:
        raise TypeError(f"use_fast_accum must be a bool, got {fast!r}")
    return Request(config, split_k, mode, dynamic, bool(invariant), fast)


def epilogue_for(epilogues: Sequence[Epilogue], options: Options) -> Epilogue:
    """The one that has the call's activation. Raises for wrong options."""
    if not epilogues[0].activations:
        return epilogues[0]
    activation, limit = options.get("activation"), options.get("limit")
    holders = [x for x in epilogues if activation in tuple(x.activations or ())]
    if not holders:
        known = ", ".join(str(name) for x in epilogues for name in x.activations or ())
        raise ValueError(f"activation is {activation!r}; it must be one of {known}")
    if limit is not None and not takes_limit(activation):
        raise ValueError(f"limit is {limit!r}, but {activation} has no clamp")
    if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
        raise ValueError(f"limit must be a positive number or None, got {limit!r}")
    for name in options.get("concat_layout") or ():
        if name not in holders[0].concatenable:
            takes = ", ".join(holders[0].concatenable) or "nothing"
            raise ValueError(f"concat_layout names {name!r}; with {activation} it takes {takes}")
    return holders[0]


def check_call(
    epilogue: Epilogue,
    form: Form,
    layouts: Layouts,
    options: Options,
    scalars: tuple[str, ...] = (),
) -> CheckedGemm:
    """Raise for wrong tensors. `form` is the op's, whether or not the call has groups."""
    is_grouped = not layouts.keys().isdisjoint(GROUPING)
    shape = sums_shape(epilogue, product_shape(layouts, is_grouped), "B_up" in layouts, options)
    if shape[-1] > MAX_SIZE:
        raise ValueError(f"gate and up have {shape[-1]} columns; no size may exceed {MAX_SIZE}")
    tensors = [(name, x.dtype, x.device) for name, x in layouts.items()]
    signature = check_signature(epilogue, form, scalars, tuple(options.items()), *tensors)
    if "B_up" in layouts and (found := layouts["B_up"].shape) != (wanted := layouts["B"].shape):
        raise ValueError(f"B_up has shape {tuple(found)}; it must be {tuple(wanted)}")
    if form.is_scaled:
        check_scales(form, layouts)
    groups = (count_groups(layouts),) if "cu_seqlens_m" in layouts else ()
    for slot in signature.given:
        check_slot_layout(slot, layouts[slot.name], shape, groups)
    allocated, device = {}, layouts["A"].device
    for output, dtype in signature.allocated:
        allocated[output.name] = Layout.dense(output.shape(shape), dtype, device)
    return CheckedGemm(shape, layouts, allocated, signature)


@functools.lru_cache(maxsize=1024)
def check_signature(
    epilogue: Epilogue,
    form: Form,
    scalars: tuple[str, ...],
    option_items: tuple[tuple[str, Any], ...],
    *tensors: tuple[str, torch.dtype, torch.device],
) -> Signature:
    """The checks that read no size, which a call on new sizes therefore skips."""
    options, dtypes = dict(option_items), {name: x for name, x, _ in tensors}
    dtypes["A"] = dtype = check_operands(form, dtypes, options)
    devices = {name: x for name, _, x in tensors}
    for name, device in devices.items():
        if device != devices["A"]:
            raise ValueError(f"{name} is on {device}, but A is on {devices['A']}")
    given = [x for x in epilogue.slots if x.name in dtypes]
    for slot in given:
        check_slot_dtype(slot, dtypes[slot.name], dtype)
    allocated = []
    for output in epilogue.outputs:
        check_asked_dtype(output, dtypes.get(output.name), options, dtype)
        if output.name not in dtypes and is_wanted(output, options):
            allocated.append((output, output_dtype(output, dtypes, options)))
    if not (form.grouped or dtypes.keys().isdisjoint(GROUPING)):
        form = formats.form_of(form.a, form.b, True)
    slots = slots_for(dict.fromkeys((*dtypes, *(x.name for x, _ in allocated), *scalars)))
    return Signature(
        epilogue=epilogue,
        form=form,
        dtype=DTYPE_NAMES[dtype],
        given=given,
        allocated=allocated,
        scalars={
            x.param: Scalar(slots[x.name], x.name in dtypes)
            for x in epilogue.inputs
            if x.name in scalars
        },
        slots=slots,
        activation=options.get("activation"),
        limit=options.get("limit"),
        concat_layout=options.get("concat_layout") or (),
    )


def is_wanted(output: Output, options: Options) -> bool:
    return not output.optional or bool(options.get(output.store_option))


def output_dtype(output: Output, dtypes: Mapping[str, Any], options: Options) -> torch.dtype:
    """Of one that the op allocates."""
    if output.dtype_option is None:
        return torch.float32
    return options.get(output.dtype_option) or dtypes[output.dtype_of]


def product_shape(layouts: Layouts, is_grouped: bool) -> Shape:
    """Of A @ B."""
    a, b = tuple(layouts["A"].shape), tuple(layouts["B"].shape)
    plain_a, plain_b = ungrouped_shapes(layouts) if is_grouped else (a, b)
    for name, shape in (("A", a), ("B", b), ("A", plain_a))[: 2 + is_grouped]:
        if len(shape) not in (2, 3):
            raise ValueError(f"{name} has shape {shape}; it must have 2 or 3 dimensions")
        if any(size > MAX_SIZE for size in shape):
            raise ValueError(f"{name} has shape {shape}; no size may exceed {MAX_SIZE}")
    if (k := plain_a[-1]) != b[-2]:
        raise ValueError(f"A has shape {a} and B {b}: K is {k} and {b[-2]}")
    if len(plain_a) == len(plain_b) == 3 and a[0] != b[0]:
        raise ValueError(f"A has shape {a} and B {b}: their batches differ")
    return *(plain_a[:-2] or plain_b[:-2]), plain_a[-2], b[-1]


def ungrouped_shapes(layouts: Layouts) -> tuple[Shape, Shape]:
    """Raise for wrong offsets or indices. Returns A's and B's shapes, as a plain GEMM has them."""
    a, b, name = tuple(layouts["A"].shape), tuple(layouts["B"].shape), offsets_name(layouts)
    if "cu_seqlens_m" in layouts and "cu_seqlens_k" in layouts:
        raise ValueError("cu_seqlens_m and cu_seqlens_k are both given; groups cut one dimension")
    for own, x in ((x, layouts[x]) for x in GROUPING if x in layouts):
        if x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{own} has dtype {x.dtype}; it must be torch.int32 or torch.int64")
        if len(x.shape) != 1 or (own == name and not x.shape[0]):
            wanted = "an offset for each group, and one more" if own == name else "1 dimension"
            raise ValueError(f"{own} has shape {tuple(x.shape)}; it must have {wanted}")
    cause, along_k = name if name in layouts else "A_idx", name == "cu_seqlens_k"
    if len(a) != 2 or (len(b) != 2 and cause != "cu_seqlens_m"):
        own, shape = ("A", a) if len(a) != 2 else ("B", b)
        raise ValueError(f"{own} has shape {shape}; with {cause} it must have 2 dimensions")
    if len(b) == 3 and b[0] != (count := count_groups(layouts)):
        raise ValueError(
            f"B has {b[0]} matrices, so {name} needs {b[0] + 1} offsets, not {count + 1}"
        )
    if index := layouts.get("A_idx"):
        a = (a[0], *index.shape) if along_k else (*index.shape, a[1])
    return ((count_groups(layouts), *a), b) if along_k else (a, b[-2:] if len(b) == 3 else b)


def sums_shape(epilogue: Epilogue, product: Shape, has_up: bool, options: Options) -> Shape:
    """That of A @ B, with the columns of an up weight too. Sizes may be symbolic."""
    *rows, n = product
    if has_up and (not epilogue.gated_weight or "B" in (options.get("concat_layout") or ())):
        raise ValueError("B_up needs a gated activation, and a B that is the gate's weight alone")
    if epilogue.gated_weight and not has_up and n % 2:
        raise ValueError(f"B has {n} columns; {options['activation']} needs an even number")
    return (*rows, 2 * n) if has_up else product


def check_operands(form: Form, dtypes: Mapping[str, Any], options: Options) -> torch.dtype:
    """Returns the call's 16-bit type."""
    for name, stored in (("A", form.a), ("B", form.b)):
        if type_name(dtype := dtypes[name]) not in stored.types and (
            name == "A" or form.type_pairs
        ):
            allowed = " or ".join(f"torch.{own}" for own in stored.types.values())
            hint = ". FP8 goes to gemm_scaled" * (type_name(dtype) in formats.FP8.types)
            raise TypeError(f"{name} has dtype {dtype}; it must be {allowed}{hint}")
    like = "B" if form.is_scaled else "A"
    for name in ("B", "B_up"):
        if name in dtypes and dtypes[name] != dtypes[like]:
            raise TypeError(f"{name} has dtype {dtypes[name]}, but {like} has {dtypes[like]}")
    return dtype_of_scaled(dtypes, options) if form.is_scaled else dtypes["A"]


def dtype_of_scaled(dtypes: Mapping[str, Any], options: Options) -> torch.dtype:
    """Scaled operands leave the 16-bit type to the outputs, and then to the bias and C."""
    if (out_dtype := options.get("out_dtype")) not in (None, torch.float32, *DTYPE_NAMES):
        allowed = "torch.bfloat16, torch.float16 or torch.float32"
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be {allowed}")
    outputs = [dtypes[x] for x in ("out", "postact_out", "preact_out") if x in dtypes]
    outputs += filter(None, (out_dtype, options.get("postact_dtype")))
    addends = [dtypes[x] for x in ("bias", "C") if x in dtypes]
    return next((x for x in (*outputs, *addends) if outputs and x in DTYPE_NAMES), torch.bfloat16)


def check_scales(form: Form, layouts: Layouts) -> None:
    scales = scales_of(form, layouts, {})
    if scales.types not in formats.FP8_PAIRS:
        first = next(iter(form.a.types.values()))
        raise TypeError(f"A and B both have dtype {layouts['A'].dtype}; one must be torch.{first}")
    if not takes(form, scales):
        raise ValueError(f"the kernels of {form.name} take other types, or other kinds of scale")


def check_slot_dtype(slot: Slot, found: torch.dtype, dtype: torch.dtype) -> None:
    """A scalar is left to `check_slot_layout`."""
    dtypes = (torch.float32,) if slot.kind is Kind.COLUMN_VECTOR else (dtype, torch.float32)
    if slot.kind is not Kind.SCALAR and found not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise TypeError(f"{slot.name} has dtype {found}; it must be {allowed}")


def check_asked_dtype(
    output: Output, given: torch.dtype | None, options: Options, dtype: torch.dtype
) -> None:
    option = output.dtype_option or ""
    if (asked := options.get(option)) not in (None, dtype, torch.float32):
        raise TypeError(f"{option} is {asked!r}; it must be {dtype} or torch.float32")
    if given is not None and asked not in (None, given):
        raise TypeError(f"{output.name} has dtype {given}, but {option} is {asked}")


def check_slot_layout(slot: Slot, x: Layout, sums: Shape, groups: Shape) -> None:
    """With `groups` along M, a row vector may be one for each."""
    name, shape = slot.name, tuple(x.shape)
    if slot.kind is Kind.SCALAR:
        if x.dtype != torch.float32 or any(size != 1 for size in shape):
            raise TypeError(
                f"{name} is a {x.dtype} tensor of shape {shape}; "
                "it must be a float, or a torch.float32 tensor of one element"
            )
        return
    whole, is_output = slot.shape(sums), isinstance(slot, Output)
    shapes = [whole]
    if slot.kind is not Kind.TILE and not is_output:
        entries = groups if slot.kind is Kind.ROW_VECTOR else ()
        shapes = [whole[-1:], (*entries, *whole)]
    if shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} has shape {shape}; it must be {allowed}")
    if is_output and overlaps_itself(x):
        raise ValueError(f"{name} overlaps itself: shape {shape}, strides {x.strides}")
    if is_output and slot.kind is Kind.COLUMN_VECTOR and not x.is_dense:
        raise ValueError(f"{name} has strides {x.strides}; it must be contiguous")
