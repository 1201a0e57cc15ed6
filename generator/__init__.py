"""The build-time half of quack_aot: it compiles, measures, selects and bakes kernels."""
