"""Which norm a module is, and what dtype it returns in each setting."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..ops.rows.norm import Formula
from .forwards import FLOATS, HALVES
from .match import check_plain, input_name
from .norm_trace import NormTrace, Setting, definition
from .recipe import Norm, NormPlan, Recipe, still_holds
from .trace import INPUT, Term, UnsupportedPattern, unordered

Names = tuple[str | None, str | None]
"""The weight's and the bias's."""
SETTINGS = [
    Setting(cuda, autocast, *dtypes)
    for cuda, autocast in itertools.product((False, True), repeat=2)
    for dtypes in itertools.product(FLOATS, repeat=2)
    if set(dtypes) != set(HALVES)
]


@functools.lru_cache(maxsize=1024)
def known_recipes(key: tuple[Any, ...]) -> list[Recipe]:
    """Those found so far for a class and its parameters, so that equal norms share one."""
    return []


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
    raise UnsupportedPattern("its forward is neither RMSNorm's nor LayerNorm's")


def find_norm(module: nn.Module) -> Recipe:
    if nn.utils.parametrize.is_parametrized(module):
        raise UnsupportedPattern("it is parametrized")
    if module._modules:
        raise UnsupportedPattern("it has children")
    parameters = {name: x for name, x in module._parameters.items() if x is not None}
    for name, value in parameters.items():
        check_plain(name, value)
    kinds = tuple((name, x.shape, x.dtype) for name, x in parameters.items())
    key: Any = type(module), kinds
    known = known_recipes(key)
    for recipe in known:
        if still_holds(module, recipe):
            return recipe
    dtypes = {x.dtype for x in parameters.values()} or {torch.float32}
    if len(dtypes) > 1:
        raise UnsupportedPattern("its parameters differ in dtype")
    recipe = trace_norm(module, dtypes.pop())
    known.append(recipe)
    return recipe


def trace_norm(module: nn.Module, dtype: torch.dtype) -> Recipe:
    """It must be a norm in its own dtype. Another setting in which it is not gets no plan."""
    own = NormTrace(module, Setting(False, False, dtype, dtype))
    own_formula, names = match_norm(own.result)
    if len(own.widths) > 1:
        raise UnsupportedPattern(f"it is sharded or broadcast: its widths are {sorted(own.widths)}")
    plans = {}
    for setting in SETTINGS:
        if not any(names) and setting.parameters != setting.dtype:
            continue
        with contextlib.suppress(UnsupportedPattern):
            trace = NormTrace(module, setting)
            formula, found = match_norm(trace.result)
            if (found, trace.widths) == (names, own.widths):
                own.methods[""] |= trace.methods[""]
                own.values[""] |= trace.values[""]
                own.bindings |= trace.bindings
                plans[tuple(setting)] = NormPlan(formula, trace.dtype, trace.keeps_order)
    kind = "layernorm" if own_formula.centred else "rmsnorm"
    norm = Norm(*names, min(own.widths, default=None), plans)
    return Recipe(kind, input_name(module), tuple(own.bindings.values()), own.watches(), norm=norm)
