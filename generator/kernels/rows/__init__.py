"""Norms, softmax and cross-entropy: kernels that reduce each row of a matrix."""
