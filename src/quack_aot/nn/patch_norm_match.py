"""Which norm a module is, and what dtype it returns in each setting."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..ops.rows.norm import Formula
from .patch_layers import FLOATS, HALVES, Norm, NormPlan, Recipe, Watch, unchanged
from .patch_match import check_plain, input_name
from .patch_norm_trace import NormTrace, Setting, definition
from .patch_trace import INPUT, Term, Unestablished, unordered

Names = tuple[str | None, str | None]
"""The weight's and the bias's."""
Known = dict[Any, list[Recipe]]
SETTINGS = [
    Setting(cuda, autocast, *dtypes)
    for cuda, autocast in itertools.product((False, True), repeat=2)
    for dtypes in itertools.product(FLOATS, repeat=2)
    if set(dtypes) != set(HALVES)
]


def parts(term: Term) -> Iterator[Term]:
    if isinstance(term, tuple):
        yield term
        for part in term[1:]:
            yield from parts(part)


@functools.lru_cache
def match_norm(term: Term) -> tuple[Formula, Names]:
    addends = {x for part in parts(term) if part[0] == "add" for x in part if type(x) is float}
    parameters = {part for part in parts(term) if part[0] == "parameter"}
    if len(parameters) <= 2 and len(addends) <= 2:
        roles = itertools.permutations([*parameters, None, None], 2)
        choices = itertools.product((False, True), addends, roles, (None, *addends))
        for centred, eps, (weight, bias), offset in choices:
            scale = weight if None in (weight, offset) else unordered("add", offset, weight)
            if term == definition(INPUT, centred, eps, scale, bias):
                names = weight and weight[1], bias and bias[1]
                return Formula(centred, eps, offset or 0.0), names
    raise Unestablished("its forward is neither RMSNorm's nor LayerNorm's")


def find_norm(module: nn.Module, known: Known) -> Recipe:
    """`known` holds the recipes found so far, so that a model's many equal norms share one."""
    if nn.utils.parametrize.is_parametrized(module):
        raise Unestablished("it is parametrized")
    if module._modules:
        raise Unestablished("it has children")
    parameters = {name: x for name, x in module._parameters.items() if x is not None}
    for name, value in parameters.items():
        check_plain(name, value)
    kinds = tuple((name, x.shape, x.dtype) for name, x in parameters.items())
    similar = known.setdefault((type(module), kinds), [])
    for recipe in similar:
        if unchanged(module, recipe.watches):
            return recipe
    dtypes = {x.dtype for x in parameters.values()} or {torch.float32}
    if len(dtypes) > 1:
        raise Unestablished("its parameters differ in dtype")
    similar.append(trace_norm(module, dtypes.pop()))
    return similar[-1]


def trace_norm(module: nn.Module, dtype: torch.dtype) -> Recipe:
    """It must be a norm in its own dtype. Another setting in which it is not gets no plan."""
    own = NormTrace(module, Setting(False, False, dtype, dtype))
    names = match_norm(own.result)[1]
    if len(own.widths) > 1:
        raise Unestablished(f"it is sharded or broadcast: its widths are {sorted(own.widths)}")
    methods, values, plans = own.methods[""], own.values[""], {}
    for setting in SETTINGS:
        if not any(names) and setting.parameters != setting.dtype:
            continue
        with contextlib.suppress(Unestablished):
            trace = NormTrace(module, setting)
            formula, found = match_norm(trace.result)
            if (found, trace.widths) == (names, own.widths):
                methods, values = methods | trace.methods[""], values | trace.values[""]
                plans[tuple(setting)] = NormPlan(formula, trace.dtype, trace.keeps_order)
    watch = Watch("", type(module), (*methods,), (*values.items(),))
    norm = Norm(*names, min(own.widths, default=None), plans)
    return Recipe(None, (), input_name(module), (watch,), norm)


def describe_norm(norm: Norm) -> str:
    centred, _, offset = next(iter(norm.plans.values())).formula
    name = "LayerNorm" if centred else "RMSNorm"
    return f"{name}, scaled by {offset:g} + {norm.weight}" if offset else name
