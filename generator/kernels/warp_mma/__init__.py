"""Kernels on `mma.sync`."""
