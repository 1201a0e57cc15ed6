"""Frozen weights in fewer than 16 bits: their formats, and the products with them."""
