"""The embedding back end in Triton, for GPUs. Start at `backend.py`.

The kernels share these names. A program works on a tile of [ROWS, WIDTH] values, where WIDTH is the dim
rounded up to a power of two; `tiles.Tile` explains ALIGN and DIM. `lane` [ROWS, 1] numbers the tile's rows,
and `column` [1, WIDTH] its columns. `at` is a position in a buffer, and `live` masks the positions that
exist.
"""
