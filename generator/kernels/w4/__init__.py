"""16-bit activations times 4-bit weights. Start at `gemm.py`."""
