"""Each family's configs, limits and launch recipe, in plain Python: none imports the DSL."""
