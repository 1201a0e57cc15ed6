"""From a recipe to a checked, cached fatbin."""
