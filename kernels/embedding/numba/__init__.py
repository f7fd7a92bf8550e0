"""The embedding back end in Numba, for float32 tables on a CPU. Start at `backend.py`.

A row is seldom in a cache, so the loops first list the addresses of the rows that they will add. `sum_rows`
then fetches those well ahead, and keeps the sum in SIMD registers.

Numba frees an array after its last mention, although its address may still be in use. So a function takes
the addresses of its arguments alone, which its caller keeps alive.
"""
