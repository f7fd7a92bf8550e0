"""Kernels that rearrange the ids and vectors which training processes exchange."""
