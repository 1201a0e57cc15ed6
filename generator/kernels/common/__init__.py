"""Parts that do not depend on how a kernel multiplies."""
