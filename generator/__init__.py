"""The build-time half of quack_aot: it enumerates, compiles, measures, selects and bakes kernels."""
