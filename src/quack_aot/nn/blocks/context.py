"""What the parts of one pass share: its tensors by name, and the results so far."""

from collections.abc import Sequence

from torch import Tensor

from ...ops.quantize.records import Copies
from .kernels import Kernels
from .spec import Pass

GRADIENT = "d "
"""It starts the name of a gradient. One of several inputs, stacked by rows, is `d a b c`."""
UNSAVED = "unsaved "
"""It starts the name of a result that only the end of the same forward pass reads."""


class Context:
    def __init__(self, kernels: Kernels, call: Pass, tensors: dict[str, Tensor]) -> None:
        self.kernels, self.call, self.half, self.tensors = kernels, call, call.half, tensors
        self.results: dict[str, Tensor] = {}
        self.copies: dict[Tensor, Copies] = {}
        """Of the results that were quantised in this pass; see `fp8_input.py`."""

    def save(self, name: str, x: Tensor) -> Tensor:
        """The backward pass finds x among its tensors, if there is to be one."""
        if self.call.wanted:
            self.results[name] = x
        return x

    def wants(self, name: str) -> bool:
        return name in self.call.wanted

    def new_gradient(self, names: Sequence[str]) -> Tensor:
        """One tensor for the gradients of inputs that differ only in their number of rows."""
        first, rows = self.tensors[names[0]], sum(self.tensors[x].shape[0] for x in names)
        gradient = self.kernels.empty(rows, *first.shape[1:], dtype=first.dtype)
        self.results[GRADIENT + " ".join(names)] = gradient
        return gradient

    def give_gradient(self, name: str, rows: Tensor) -> None:
        if self.wants(name):
            self.results[GRADIENT + name] = rows.view(self.tensors[name].shape)

    def are_alike(self, names: Sequence[str]) -> bool:
        """Whether these can have one `new_gradient`."""
        return all(map(self.wants, names)) and len({self.tensors[x].dtype for x in names}) == 1

    def rows(self, name: str) -> Tensor:
        """A contiguous (batch, sequence, ...) tensor with a row for each token, or such rows."""
        x = self.tensors[name]
        return x if x.ndim == 2 else x.flatten(2).flatten(0, 1)
