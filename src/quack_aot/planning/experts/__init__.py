"""The planners of the kernels that serve mixtures of experts."""
