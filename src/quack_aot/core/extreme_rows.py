"""The kernels for very short and very long rows: their names, and what each thread takes."""

THREADS = 256
COLUMNS = 4
"""Of a row, for each thread."""
SHORT_ROWS, LONG_ROWS = 2, 4
"""The rows that a thread loads at once."""


def short_kernel(backward: bool, dtype: str) -> str:
    return f"short_softmax{'_backward' * backward}_{dtype}"


def columns_kernel(dtype: str) -> str:
    return f"columns_{dtype}"
