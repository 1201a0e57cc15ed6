"""The experts and the routers of `transformers`."""
