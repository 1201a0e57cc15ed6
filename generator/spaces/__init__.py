"""Each family's configs, limits and launch recipe, in plain Python: nothing here imports the DSL."""
