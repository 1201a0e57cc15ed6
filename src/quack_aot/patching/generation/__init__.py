"""A patched model's step on one new token a sequence, with a cache and no gradients."""
