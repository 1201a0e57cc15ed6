"""Linear layers that share an input, such as Q, K and V, as one GEMM in each direction."""

import torch
from torch import Tensor

from ...ops.gemm.joined import Product
from .adapters import Adapters
from .context import Context
from .norms import normalise


class Projection:
    def __init__(self, context: Context, layers: tuple[str, ...]) -> None:
        """It has those of the `layers` that are present. Their results lie side by side."""
        self.context, self.kernels, self.tensors = context, context.kernels, context.tensors
        self.outputs: dict[str, slice] = {}
        self.width = 0
        for layer in (x for x in layers if f"{x}.weight" in self.tensors):
            start = self.width
            self.width += self.tensors[f"{layer}.weight"].shape[0]
            self.outputs[layer] = slice(start, self.width)
        self.adapters = Adapters(context, self.outputs)
        self.trains = context.call.wants(*layers)
        """A weight, a bias or an adapter needs a gradient."""

    def normalise(
        self, name: str, x: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The norm whose result is these layers' input; see `norms.normalise`."""
        return normalise(self.context, name, x, residual)

    def forward(self, x: Tensor) -> Tensor:
        weights, extra = [weight.T for weight in self.weights()], self.adapters.forward(x)
        return self.kernels.side_by_side(x, weights, extra=extra, bias=self.bias())

    def forward_in(self, dtype: torch.dtype, x: Tensor) -> Tensor:
        """For one layer with no adapter."""
        product = Product(x, self.weights()[0].T)
        return self.kernels.summed([product], bias=self.bias(), out_dtype=dtype)

    def added_to(self, residual: Tensor, x: Tensor, extra: Product | None) -> Tensor:
        """For one layer, in the residual's dtype. `extra` is `adapters.forward(x)`."""
        products = [Product(x, self.weights()[0].T), *([extra] if extra else [])]
        return self.kernels.summed(products, bias=self.bias(), C=residual, out_dtype=residual.dtype)

    def forward_gated(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        """For a gate and up: the pre-activation, if a gradient needs it, and the activation."""
        weights = self.weights()
        gate, up = weights if len(weights) == 2 else weights[0].chunk(2)
        products = [Product(x, gate.T, up.T)]
        if extra := self.adapters.forward(x):
            products.append(Product(extra.a, *extra.b.chunk(2, 1)))
        activation, saves = self.context.half.activation, bool(self.context.call.wanted)
        return self.kernels.gated(products, activation, bias=self.bias(), store_preact=saves)

    def input_gradient(
        self, dy: Tensor, d_low: Tensor | None, addend: Tensor | None = None
    ) -> Tensor:
        """With an addend, it has the addend's dtype. `d_low` is `adapters.low_gradient(dy)`."""
        kernels, dtype = self.kernels, None if addend is None else addend.dtype
        for part in self.adapters.dropped_gradients(d_low):
            whole = kernels.gemm(part.product.a, part.product.b)
            total = kernels.empty(*whole.shape, dtype=dtype)
            addend = kernels.write(total, whole, part.scale, part.mask, addend)
        return self.product_gradient(dy, d_low, addend)

    def product_gradient(self, dy: Tensor, d_low: Tensor | None, addend: Tensor | None) -> Tensor:
        """`input_gradient`, without the shares of adapters that have dropout."""
        dtype = None if addend is None else addend.dtype
        return self.kernels.summed(self.backward_products(dy, d_low), C=addend, out_dtype=dtype)

    def preact_gradient(
        self, dy: Tensor, d_low: Tensor | None, preact: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For the layer after a gated activation: the gradient as [gate; up], and its own input."""
        kernels, activation = self.kernels, self.context.half.activation
        products = self.backward_products(dy, d_low)
        d_preact, postact = kernels.gated_gradient(products, preact, activation)
        # The activation's derivative works on each element alone, so a mask can come after it.
        for part in self.adapters.dropped_gradients(d_low):
            whole, _ = kernels.gated_gradient([part.product], preact, activation)
            for total, share in zip(d_preact.chunk(2, 1), whole.chunk(2, 1), strict=True):
                kernels.write(total, share, part.scale, part.mask, total)
        return d_preact, postact

    def parameter_gradients(self, x: Tensor, dy: Tensor, d_low: Tensor | None) -> None:
        kernels = self.kernels
        for names, columns in self.trained("weight"):
            self.weight_gradient(x, dy, columns, self.context.new_gradient(names))
        for names, columns in self.trained("bias"):
            ones = kernels.write(kernels.empty(1, dy.shape[0]))
            kernels.gemm(ones, dy[:, columns], self.context.new_gradient(names)[None])
        if d_low is not None:
            self.adapters.weight_gradients(x, dy, d_low)

    def weight_gradient(self, x: Tensor, dy: Tensor, columns: slice, out: Tensor) -> None:
        self.kernels.gemm(dy[:, columns].T, x, out)

    def trained(self, kind: str) -> list[tuple[list[str], slice]]:
        """The weights or the biases that need a gradient, in groups that one GEMM computes."""
        columns = {f"{layer}.{kind}": own for layer, own in self.outputs.items()}
        if self.context.are_alike(list(columns)):
            return [(list(columns), slice(0, self.width))]
        return [([name], own) for name, own in columns.items() if self.context.wants(name)]

    def backward_products(self, dy: Tensor, d_low: Tensor | None) -> list[Product]:
        weights = self.weights()
        parts = dy.split([x.shape[0] for x in weights], 1)
        return [*map(Product, parts, weights), *self.adapters.input_gradient(d_low)]

    def weights(self) -> list[Tensor]:
        """As the layers hold them. Under autocast they must be copied anyway, and so become one."""
        weights = [self.tensors[f"{layer}.weight"] for layer in self.outputs]
        if all(x.dtype == self.kernels.dtype for x in weights):
            return weights
        whole = self.kernels.empty(self.width, weights[0].shape[1])
        for weight, rows in zip(weights, self.outputs.values(), strict=True):
            self.kernels.write(whole[rows], weight)
        return [whole]

    def bias(self) -> Tensor | None:
        biases = [self.tensors.get(f"{layer}.bias") for layer in self.outputs]
        dtypes = {x.dtype for x in biases if x is not None}
        if len(biases) == 1 or not dtypes:
            return biases[0]
        whole = self.kernels.empty(
            1, self.width, dtype=torch.float32 if len(dtypes) > 1 else dtypes.pop()
        )
        for bias, columns in zip(biases, self.outputs.values(), strict=True):
            if bias is None:
                self.kernels.write(whole[:, columns], scale=0.0)
            else:
                self.kernels.write(whole[:, columns], bias[None])
        return whole[0]
