"""A decoder layer on one new token of each sequence."""
