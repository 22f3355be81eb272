"""xnorm's benchmarks. Run `python -m benchmarks --help` from the root of a checkout."""
