"""What other code gets when it reads a packed weight as a module's attribute.

The parameter holds data that means nothing without its scales. Code that was written for a plain
layer would convert or multiply it all the same, so it gets a view that refuses both. The parameter
itself stays plain, for our kernels, `state_dict`, `parameters` and FSDP2.
"""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..distributed import is_dtensor

NOT_VALUES = (
    "a packed weight was read as if it held its values, but its data means nothing without its "
    "scales. If a module or an adapter reads a layer's weight and does not only call the layer, "
    "have quantize skip that layer. For the data itself, use state_dict()"
)
REINTERPRETING = Tensor.view, torch._scaled_mm
"""They give another dtype, but take nothing for values."""


def refuse() -> NoReturn:
    raise RuntimeError(NOT_VALUES)  # an operator would replace a TypeError's message


class PackedData(Tensor):
    """An alias of a tensor. It can be inspected, moved and sliced, but meets no other dtype."""

    source: Tensor

    def __new__(cls, source: Tensor) -> "PackedData":
        alias = Tensor._make_subclass(cls, source)
        vars(alias)["source"] = source
        return alias

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = tree_leaves((args, kwargs))
        dtype = next(x.source.dtype for x in given if isinstance(x, cls))
        args, kwargs = tree_map_only(cls, lambda x: x.source, (args, kwargs or {}))
        if func in REINTERPRETING or getattr(func, "namespace", None) == "quack_aot":
            result = func(*args, **kwargs)
        else:
            result = without_values(func, args, kwargs, dtype)
        return tree_map_only(Tensor, lambda x: cls(x) if x.dtype == dtype else x, result)

    def __getattr__(self, name: str) -> Any:
        if name == "_is_param":  # by this, a subclass's instance counts as a parameter
            return isinstance(self.source, nn.Parameter)
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # `nn.Parameter(self)` ends so, and its result must be a plain one
            vars(self).clear()
            object.__setattr__(self, "__class__", nn.Parameter)
        elif name == "data" and holds_values(value):
            refuse()
        else:
            setattr(self.source, name, plain(value))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedData":
        return PackedData(copy.deepcopy(self.source, memo))


class TracedData:
    """It takes `PackedData`'s place under `torch.compile` and export, and has only metadata."""

    def __init__(self, source: Tensor) -> None:
        self.dtype, self.device, self.shape = source.dtype, source.device, source.shape
        self.ndim, self.is_cuda, self.requires_grad = source.ndim, source.is_cuda, False

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> NoReturn:
        refuse()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {NOT_VALUES}")


def without_values(func: Callable[..., Any], args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """The result of a call on data in `dtype`, unless the call converts it or computes with it."""
    if any(map(holds_values, tree_leaves((args, kwargs)))):
        refuse()
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:  # most arithmetic lacks FP8, which older torch says only in words
        if isinstance(error, NotImplementedError) or "not implemented for" in str(error):
            refuse()
        raise
    if any(
        isinstance(x, Tensor) and x.dtype not in (dtype, torch.bool) for x in tree_leaves(result)
    ):
        refuse()
    return result


def holds_values(x: Any) -> bool:
    """Whether it is a tensor of plain floats, or the dtype of one."""
    dtype = x.dtype if isinstance(x, Tensor) else x
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1


def guarded(data: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return TracedData(data)
    if type(data) in (nn.Parameter, Tensor):
        return PackedData(data)
    return data if is_dtensor(data) else TracedData(data)


def plain(x: Any) -> Any:
    return x.source if isinstance(x, PackedData) else x
