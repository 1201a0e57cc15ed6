"""Layers, and `patch`, which puts them into an existing model."""
