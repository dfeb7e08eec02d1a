"""Benchmarks, the paper reproduced, and studies of real data. They use public names only."""
