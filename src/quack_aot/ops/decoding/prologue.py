"""All that a decode step needs before its first layer, as one step of a chain.

    hidden = embedding[ids] * embedding_scale            (a row of NaN for an id out of range)
    angles = (position_ids + length + position) * inv_freq
    cos, sin = scaling * cos(angles), scaling * sin(angles)

Each is rounded as transformers rounds it. `inv_freq2` gives `cos2` and `sin2`. Every input is
optional: `ids` is (B,), `position_ids` (B or 1,), `length` one integer, and `position` a float.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...planning.decoding import prologue as planner
from ...planning.decoding.prologue import TABLES
from ...planning.launch import slots_for
from ...planning.tensors import Layout
from ...runtime.chain import Steps
from ...runtime.launch import Arguments, Prepared, allocators, device_at
from ..arguments import DTYPE_NAMES

INTEGERS = ("ids", "position_ids", "length")
TENSORS = (*INTEGERS, "embedding", "inv_freq", "inv_freq2")
RESULTS = ("hidden", "cos", "sin", "cos2", "sin2")


class PrologueOptions(NamedTuple):
    embedding_scale: float = 1.0
    scalings: tuple[float, ...] = (1.0, 1.0)
    """For each table."""
    table_dtype: torch.dtype | None = None
    """By default the embedding's, and without one fp32."""
    half_tables: bool = False
    """A table has a column for each frequency. Otherwise its columns come twice."""


def begin_step(
    steps: Steps, tensors: Mapping[str, Any], options: PrologueOptions
) -> dict[str, Tensor]:
    arguments = {name: tensors[name] for name in TENSORS if tensors.get(name) is not None}
    arguments["position"] = tensors.get("position", 0.0)
    found = steps.run(PROLOGUE, arguments, options)
    return {name: found[name] for name in RESULTS if name in found}


def can_begin_step(
    steps: Steps, tensors: Mapping[str, Any], options: PrologueOptions | None = None
) -> bool:
    """Whether `begin_step` can serve a call. It asks only the tensors' layouts."""
    layouts = {x: steps.layout(tensors[x]) for x in TENSORS if tensors.get(x) is not None}
    if fault_of(layouts, options or PrologueOptions()):
        return False
    device = device_at(steps.place, "embedding")
    return device is None or not planner.obstacle(device.dispatcher, layouts)


def fault_of(layouts: Mapping[str, Layout], options: PrologueOptions) -> str | None:
    """What is wrong with a call, on any device."""
    if ("ids" in layouts) != ("embedding" in layouts):
        return "ids and embedding must come together"
    if "ids" not in layouts and "inv_freq" not in layouts:
        return "there must be an embedding or inv_freq"
    if len({x.device for x in layouts.values()}) > 1:
        return f"the tensors are on {sorted({str(x.device) for x in layouts.values()})}"
    if len(options.scalings) < 1 + ("inv_freq2" in layouts):
        return f"each table needs a scaling, got {options.scalings}"
    dtypes = {options.table_dtype or torch.float32}
    for name, x in ((name, layouts[name]) for name in TENSORS if name in layouts):
        if name == "length" and math.prod(x.shape) != 1:
            return f"length must be one integer, got shape {tuple(x.shape)}"
        if name != "length" and len(x.shape) != (dims := 1 + (name == "embedding")):
            return f"{name} must be {dims}-D, got shape {tuple(x.shape)}"
        if name in INTEGERS and x.dtype not in (torch.int32, torch.int64):
            return f"{name} must be int32 or int64, got {x.dtype}"
        if name == "embedding" and x.dtype not in DTYPE_NAMES:
            return f"embedding must be bfloat16 or float16, got {x.dtype}"
        dtypes |= set() if name in INTEGERS else {x.dtype}
    if not any(dtypes <= {torch.float32, x} for x in DTYPE_NAMES):
        return f"floats must be fp32 or of one 16-bit dtype, got {sorted(map(str, dtypes))}"
    return None


def results_of(layouts: Mapping[str, Layout], options: PrologueOptions) -> dict[str, Layout]:
    results, dtype, device = {}, torch.float32, next(iter(layouts.values())).device
    if embedding := layouts.get("embedding"):
        shape, dtype = (layouts["ids"].shape[0], embedding.shape[1]), embedding.dtype
        results["hidden"] = Layout.dense(shape, dtype, device)
    rows = layouts["position_ids"].shape[0] if "position_ids" in layouts else 1
    for table in (x for x in TABLES if x.inv_freq in layouts):
        shape = rows, layouts[table.inv_freq].shape[0] * (2 - options.half_tables)
        layout = Layout.dense(shape, options.table_dtype or dtype, device)
        results |= {table.cos: layout, table.sin: layout}
    return results


class Prologue:
    scalars: tuple[str, ...] = ("position",)

    def prepare(
        self, layouts: dict[str, Layout], options: PrologueOptions, invariant: bool
    ) -> Prepared:
        if fault := fault_of(layouts, options):
            raise ValueError(fault)
        results, (first, x) = results_of(layouts, options), next(iter(layouts.items()))
        prepared = Prepared(allocators=allocators(results))
        if (device := device_at(x.device, first)) is None:
            prepared.definition = functools.partial(define, options)
            return prepared
        if obstacle := planner.obstacle(device.dispatcher, layouts):
            raise ValueError(obstacle)
        slots = slots_for((*layouts, *self.scalars, *results))
        scales = options.embedding_scale, *options.scalings
        launches = planner.launches(device.dispatcher, layouts | results, slots, scales)
        prepared.bind(device, launches, 0, slots)
        return prepared


PROLOGUE = Prologue()


def define(options: PrologueOptions, arguments: Arguments) -> None:
    if "hidden" in arguments:
        ids, embedding, hidden = (arguments[x] for x in ("ids", "embedding", "hidden"))
        inside = (ids >= 0) & (ids < len(embedding))
        rows = embedding[ids * inside] if len(embedding) else hidden
        scale = rows.new_tensor(options.embedding_scale)
        hidden.copy_((rows * scale).where(inside[:, None], math.nan))
    for table, scaling in zip(TABLES, options.scalings, strict=False):
        if (inv_freq := arguments.get(table.inv_freq)) is not None:
            positions = inv_freq.new_full((1,), int(arguments["position"]), dtype=torch.int64)
            positions = positions + arguments.get("position_ids", 0) + arguments.get("length", 0)
            angles = positions.float().view(-1, 1) * inv_freq.float()
            angles = angles.repeat(1, 2 - options.half_tables)
            arguments[table.cos].copy_(angles.cos() * scaling)
            arguments[table.sin].copy_(angles.sin() * scaling)
