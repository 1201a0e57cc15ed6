"""Planning the kernels on 4-bit weights."""
