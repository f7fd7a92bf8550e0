"""The embedding back end in Triton, for GPUs."""
