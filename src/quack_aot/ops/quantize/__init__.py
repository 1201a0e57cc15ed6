"""Quantising to FP8, alone or as the end of a norm or an activation; start at `steps.py`."""
