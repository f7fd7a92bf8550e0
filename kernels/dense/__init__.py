"""Triton kernels for the dense layers and the loss."""
