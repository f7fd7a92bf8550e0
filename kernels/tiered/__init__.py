"""Triton kernels for tables that lie partly in host memory, or that have partial sums."""
