"""Embedding tables: the torch modules, and their back ends in `triton/`, `numba/` and `pytorch/`.

A feature reads one table. A bag is the ids of one feature in one sample, and a lookup is one id in a bag.
Each back end has a `backend.py` with the same four functions: `forward`, `backward`, `weight_gradients` and
`apply_gradients`.
"""
