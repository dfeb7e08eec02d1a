"""Benchmarks that measure gajax and other libraries in the same run."""
