"""Embedding tables: the torch modules, and their back ends in `pytorch/` and `triton/`."""
