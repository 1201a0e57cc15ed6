"""What the kernels and the planner agree on about a GEMM whose operands lie in several tensors."""

from .problem import Variant

PREFIX = "joined_"
"""Such a kernel's name is this, and then that of the ordinary kernel with its config."""
K_TILE = 64
"""That of every such kernel. Each piece starts at a multiple of it along K."""
WIDE_GATED = "persistent_128x256x64_c2x1_s4"
"""The gated kernel of this config stores by TMA, unlike its ordinary one. Its tile takes the least
energy to multiply, which sets the pace of a large model's step."""


def most_pieces(variant: Variant) -> int:
    return 2 if variant.epilogue else 4


def operand_names(variant: Variant) -> tuple[str, ...]:
    """Each piece has a tensor map for each."""
    return ("a", "b", "up") if variant.fusion.gated_weight else ("a", "b")


def piece_param(piece: int, field: str = "") -> str:
    """The name of one of a piece's parameters; with no field, their prefix."""
    return f"piece{piece}_{field}" if field else f"piece{piece}"
