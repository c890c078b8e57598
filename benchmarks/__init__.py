"""Benchmarks. `make bench` runs this package; the scripts beside it are run by path."""
