"""The parts that the tiled GEMMs of all architectures are made of."""
