"""Tensors whose memory does not hold their values, and so must never reach a kernel.

PyTorch has several kinds: a negated view, autograd's ZeroTensor, the wrappers of `vmap` and of
functionalisation, a subclass that keeps its data elsewhere, and a tensor whose storage was freed,
as FSDP frees a weight's.
"""

from torch import Tensor

LOW_ADDRESS = 2**40
"""A tensor with no memory gives its offset as its address, which is below this. Most real addresses
are above it, so they need no closer look. `csrc/launcher.c` has the same bound."""


def lacks_memory(x: Tensor) -> bool:
    """Whether a dense tensor has elements but no memory. A meta tensor is not meant to have any."""
    return x.numel() > 0 and not x.is_meta and not x.untyped_storage().data_ptr()


def materialised(name: str, x: Tensor, written: bool) -> Tensor:
    """x, or a copy that holds its values. A tensor that the op writes cannot be a copy."""
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(x).__name__}; only plain, dense tensors are supported")
    if x.data_ptr() < LOW_ADDRESS and lacks_memory(x):
        if written or not x._is_zerotensor():
            raise ValueError(f"{name} has no memory: its storage was freed, or never allocated")
        return x.clone()
    if not x.is_neg():
        return x
    if written:
        raise ValueError(f"{name} is a lazily negated view, which cannot be written")
    return x.resolve_neg()
