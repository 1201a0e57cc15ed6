"""The kernels that are in no table, and that no tuned kernel's call launches on the way."""

UNTUNED_FAMILIES = (
    "joined",
    "linear",
    "heads",
    "loss",
    "masked_add",
    "decode",
    "routing",
    "attention",
    "prologue",
    "quantize",
    "unpack",
    "permute",
    "direct",
    "short",
    "columns",
)
"""Each one's kernels have names that start with it, and edge cases in `testing/untuned`."""


def untuned_family(kernel: str) -> str | None:
    return next((x for x in UNTUNED_FAMILIES if kernel.startswith(f"{x}_")), None)
