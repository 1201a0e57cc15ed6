"""`explain`: what a GEMM would run, and why."""

import functools
from dataclasses import dataclass

import torch

from ..core.config import GemmConfig, SplitKMode
from ..core.dispatch import Dispatcher
from ..core.errors import UnsupportedDeviceError
from ..core.pack import Pack, shipped_packs
from ..core.problem import EPILOGUES, LAYOUTS, GemmProblem
from ..runtime.device import get_device
from ..runtime.tensors import Layout
from . import fused_call
from .gemm_call import Request, check_request, check_tensors, normalise
from .gemm_plan import plan_gemm
from .invariance import scopes

RUNNERS_UP = 4


@dataclass(frozen=True)
class Explanation:
    problem: GemmProblem
    gpu: str
    table: str
    """The GPU on which the table was measured."""
    config: GemmConfig | None
    """None when the result is empty or K is 0."""
    reason: str
    predicted_us: float | None
    """The cost model's estimate for the GEMM kernel, without any repacking."""
    runners_up: list[tuple[GemmConfig, float]]
    launches: list[str]
    split_k: int
    scratch_bytes: int

    def __str__(self) -> str:
        borrowed = "" if self.table == self.gpu else f", with the table of {self.table}"
        lines = [f"{self.problem} on {self.gpu}{borrowed}"]
        rows = {
            "config": f"{self.config or 'none'} ({self.reason})",
            "predicted": "unknown" if self.predicted_us is None else f"{self.predicted_us:.1f} us",
            "launches": ", ".join(self.launches) or "none",
            "parts of K": self.split_k,
            "scratch": f"{self.scratch_bytes} bytes",
        }
        lines += [f"  {name:<11}{value}" for name, value in rows.items()]
        lines += [f"  {'runner-up':<11}{x} ({time_us:.1f} us)" for x, time_us in self.runners_up]
        return "\n".join(lines)


def explain(
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "nt",
    epilogue: str | None = None,
    out_dtype: torch.dtype | None = None,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    gpu: str | None = None,
) -> Explanation:
    """What `gemm` runs for dense operands of these sizes. Print the result.

    `layout` is A's order, then B's: `n` is row-major and `t` a transposed view. `gpu` names a
    shipped table, such as "h100", and then no GPU is needed; the default is the current device.

    `epilogue` is "act" or "gated" for `gemm_act` without its pre-activation, and "dact" or "dgated"
    for `gemm_dact`. `n` is always that of A @ B.
    """
    for name, size in (("m", m), ("n", n), ("k", k), ("batch", batch)):
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"{name} must be an int of 0 or more, got {size!r}")
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")
    if epilogue not in (None, *EPILOGUES):
        raise ValueError(f"epilogue must be one of {tuple(EPILOGUES)} or None, got {epilogue!r}")
    layouts = {}
    matrices = [("A", m, k, layout[0]), ("B", k, n, layout[1])]
    if backward := epilogue in ("dact", "dgated"):
        matrices.append(("PreAct", m, 2 * n if epilogue == "dgated" else n, "n"))
    for name, rows, cols, order in matrices:
        strides = (rows * cols, cols, 1) if order == "n" else (rows * cols, 1, rows)
        shape, place = (batch, rows, cols), torch.device("meta")
        layouts[name] = Layout(torch.Tensor, shape, strides, dtype, place, 0, False)
    request = Request(config, split_k, split_k_mode, dynamic_scheduler, bool(scopes))
    check_request(request)
    dispatcher = dispatcher_for(gpu)
    if epilogue:
        activation = "glu" if epilogue.endswith("gated") else None
        fusion = fused_call.Fusion(backward, activation, None, (), backward, out_dtype)
        call = fused_call.normalise(layouts, fusion, *fused_call.check_tensors(layouts, fusion))
    else:
        call = normalise(layouts, check_tensors(layouts, out_dtype), config)
    plan = plan_gemm(dispatcher, call, request)
    choice = plan.choice
    ranking = dispatcher.ranking(plan.problem, split_k, request.invariant) if choice else []
    others = [(x.config, time_us) for x, time_us in ranking if choice and x.config != choice.config]
    return Explanation(
        plan.problem,
        dispatcher.gpu.name,
        dispatcher.table.gpu.name if dispatcher.table else "none",
        choice.config if choice else None,
        choice.reason if choice else "nothing to multiply",
        dispatcher.predict_us(plan.problem, choice) if choice else None,
        others[:RUNNERS_UP],
        [launch.kernel for launch in plan.launches],
        plan.parts,
        plan.scratch_bytes,
    )


def dispatcher_for(gpu: str | None) -> Dispatcher:
    if gpu is not None:
        return _shipped_dispatcher(gpu)
    if not torch.cuda.is_available():
        raise UnsupportedDeviceError('no CUDA GPU is visible; name one, as in gpu="h100"')
    return get_device(torch.cuda.current_device()).dispatcher


@functools.cache
def _shipped_dispatcher(name: str) -> Dispatcher:
    known = []
    for folder in shipped_packs().values():
        pack = Pack(folder)
        for slug, gpu in pack.gpus.items():
            if gpu.is_named(name):
                return Dispatcher(pack, gpu)
            known.append(slug)
    raise ValueError(f"gpu is {name!r}; the shipped tables are {', '.join(known) or 'none'}")
