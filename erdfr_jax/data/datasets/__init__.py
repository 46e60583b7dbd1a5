"""The readers of the benchmarks' datasets, and their downloads."""
