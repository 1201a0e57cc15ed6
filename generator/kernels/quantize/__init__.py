"""Quantising to FP8; start at `tiles.py`."""
