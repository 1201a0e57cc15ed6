"""The kernels that serve mixtures of experts."""
