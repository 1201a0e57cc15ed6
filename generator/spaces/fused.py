"""What the kernels with a fused epilogue tell the planner."""

from quack_aot.core.activations import GATED, PLAIN


def facts(epilogue: str) -> dict[str, list[str | None]]:
    """An activation's number is its place in this list."""
    return {"activations": list(GATED if epilogue.endswith("gated") else PLAIN)}
