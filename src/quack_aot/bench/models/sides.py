"""The ways to run a model: ours, and those that a user would pick instead."""

import copy
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...patching.cards import fuses_layers
from ...patching.packed.quantize import quantize
from ...patching.patch import patch
from .workloads import Job, Workload

EAGER, LIGER, COMPILED = "eager", "liger", "compiled"
OURS, OURS_NO_LOGITS, OURS_COMPILED = "ours", "ours_no_logits", "ours_compiled"
OURS_FP8, OURS_INT4 = "ours_fp8", "ours_int4"
RIVALS = (EAGER, LIGER, COMPILED)


def sides_of(workload: Workload, model: Any, compiles: bool) -> dict[str, Callable[[], Any]]:
    """A function that makes each side. Eager comes first, and the model stays as it is."""
    sides = {EAGER: lambda: model, OURS: lambda: patched(twin(model))}
    if workload.job.trains and workload.model.is_causal:
        sides[OURS_NO_LOGITS] = lambda: patched(twin(model), logits=False)
        if fuses_layers(next(model.parameters())):
            sides[OURS_FP8] = lambda: patched(twin(model), fp8=True)
    for format in workload.formats if fuses_layers(next(model.parameters())) else ():
        sides[f"{OURS}_{format}"] = functools.partial(quantized_twin, model, format)
    if workload.job.trains and workload.model.has_liger and has_liger():
        sides[LIGER] = lambda: with_liger(twin(model))
    if compiles:
        sides[COMPILED] = lambda: compiled(workload, twin(model))
        sides[OURS_COMPILED] = lambda: compiled(workload, patched(twin(model)))
    return sides


def twin(model: Any) -> Any:
    """New modules, with the same parameters and buffers."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def patched(model: Any, **options: Any) -> Any:
    patch(model, **options)
    return model


def quantized_twin(model: Any, format: str) -> Any:
    quantize(side := twin(model), format)
    return side


def compiled(workload: Workload, model: Any) -> Any:
    """As a careful user compiles for this job."""
    if workload.job is Job.GENERATE:  # it then compiles the model itself, and replays a CUDA graph
        model.generation_config.cache_implementation = "static"
        return model
    if workload.job is Job.DECODE:  # it is captured as the other sides are
        return torch.compile(model, mode="max-autotune-no-cudagraphs", dynamic=False)
    # Layer by layer: compiled whole, a model builds a mask that makes attention 3 times slower.
    inner = without_peft(model)
    body = inner.base_model
    for module in (*body.layers, body.norm) if workload.model.is_causal else body.encoder.layer:
        module.compile(dynamic=False)
    if workload.model.is_causal:
        inner.loss_function = torch.compile(inner.loss_function, dynamic=False)
    return model


def has_liger() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def with_liger(model: Any) -> Callable[..., Any]:
    """Liger also edits the model's Python module. Its edits hold only while its own side runs."""
    liger, inner = importlib.import_module("liger_kernel.transformers"), without_peft(model)
    names = vars(sys.modules[type(inner).__module__])
    original = dict(names)
    try:
        liger._apply_liger_kernel_to_instance(inner)
        edited = dict(names)
    finally:
        names.update(original)

    def call(**inputs: Any) -> Any:
        names.update(edited)
        try:
            return model(**inputs)
        finally:
            names.update(original)

    return call
