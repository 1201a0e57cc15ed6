"""Models with packed weights: making them, loading them, and running their modules."""
