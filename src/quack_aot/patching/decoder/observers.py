"""Who is watching a decoder layer's call: hooks, modes, tracers and checkpoints."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from ...ops.routing import constant
from ...ops.saved import saving_through_hooks

CAPTURING_HOOK = "output_capturing_hook"
"""transformers leaves one on each attention and router once a call has asked for their outputs."""
ROUTER_LOGITS, ATTENTION_WEIGHTS = 0, 1
"""Their places among the outputs."""

_notes = WeakIdKeyDictionary()


def only_captures(module: Any, output: int) -> bool:
    """Its only hooks are those by which transformers collects this one of its outputs."""
    others = module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any([len(x) > 0 for x in others]) or "forward" in module.__dict__:
        return False
    return all([captures(hook, output) for hook in module._forward_hooks.values()])


@constant
def captures(hook: Any, output: int) -> bool:
    if getattr(hook, "__name__", "") != CAPTURING_HOOK:
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return "index" in cells and cells["index"].cell_contents == output


def checkpoint_notes(cos: Tensor) -> dict[int, int] | None:
    """Under a checkpoint: by each layer's id, how much of it was fused in this call of the model.

    A recomputation must save the same tensors, though a hook or a mode may have come or gone. It is
    given the same `cos`, which so stands for the call.
    """
    return _notes.setdefault(cos, {}) if saving_through_hooks() else None


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def needs_separate_ops() -> bool:
    """A dispatch mode, such as a checkpointing policy, must see each GEMM. So must an export."""
    return is_exporting() if is_dynamo_compiling() else _len_torch_dispatch_stack() > 0


@constant
def is_exporting() -> bool:
    return getattr(torch.compiler, "_is_exporting_flag", False)
