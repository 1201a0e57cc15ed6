"""A model's step on one new token a sequence, as a native call for each decoder layer."""
