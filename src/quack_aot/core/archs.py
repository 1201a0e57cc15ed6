"""The architectures that have kernels, and what each one's cards can do."""

from typing import NamedTuple

DEFAULT_ARCH = "sm_90a"
RESERVED_SMEM_BYTES = 1024  # the driver's share of each block
SM_SMEM_BYTES = 233_472
"""The most that any card has."""
STAND_IN_SUFFIX = "-on-90"
MORE_OPS = {"persistent": ("grouped", "scaled"), "tmem": ("grouped",)}
"""The families that take groups, or FP8."""


class Arch(NamedTuple):
    target: str
    """What ptxas assembles for."""
    capabilities: tuple[tuple[int, int], ...]
    source: str
    """What the kernels that are not its own are traced for. Later cards take the same PTX."""
    families: tuple[str, ...]
    block_smem_bytes: int
    """On the card that has most."""
    sm_threads: int
    """On the card that has fewest."""

    @property
    def has_clusters(self) -> bool:
        """They come with TMA and with dependent launch."""
        return self.source != "sm_80"

    @property
    def ops(self) -> tuple[str, ...]:
        """Those that it has kernels for."""
        return ("gemm", "rows", *(x for family in self.families for x in MORE_OPS.get(family, ())))


CARD_ARCHS = {
    "sm_80": Arch(
        "sm_80", ((8, 0), (8, 6), (8, 9)), "sm_80", ("warpcp", "gemv"), 166_912, sm_threads=1536
    ),
    "sm_90a": Arch(
        "sm_90a", ((9, 0),), "sm_90a", ("persistent", "split", "gemv"), 232_448, sm_threads=2048
    ),
    "sm_100f": Arch(
        "sm_100f", ((10, 0), (10, 3)), "sm_90a", ("tmem", "warp", "gemv"), 232_448, sm_threads=2048
    ),
    "sm_120f": Arch(
        "sm_120f", ((12, 0), (12, 1)), "sm_90a", ("warp", "gemv"), 101_376, sm_threads=1536
    ),
}
STAND_INS = {
    name + STAND_IN_SUFFIX: CARD_ARCHS[name]._replace(target="sm_90a", capabilities=((9, 0),))
    for name in ("sm_80", "sm_120f")
}
"""Another architecture's very PTX, assembled for Hopper, where it can be tested and timed."""
ARCHS = CARD_ARCHS | STAND_INS


def arch_of(capability: tuple[int, int]) -> str | None:
    """The architecture whose kernels run on a compute capability."""
    return next((name for name, x in CARD_ARCHS.items() if capability in x.capabilities), None)
