"""Checking and timing kernels on a GPU, for the tuner, `verify` and `bench` alike."""
