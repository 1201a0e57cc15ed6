"""CuTe DSL sources: a folder a family, and the parts that they share."""
