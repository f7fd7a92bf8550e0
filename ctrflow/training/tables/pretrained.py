"""Starting embedding tables from pretrained vectors."""

from pathlib import Path

import numpy as np
import torch

from ctrflow.training.tables.slices import PIECE_VALUES, RowRange


def start_from_vectors(path: Path, table: RowRange) -> None:
    """Overwrite the rows of `table` that have a vector in the [rows, length] file at `path`."""
    vectors = np.load(path, mmap_mode="r")
    projection = _projection(vectors, table.values.shape[1])
    for values, rows, _ in table.pieces():
        own = vectors[rows.start : rows.stop : rows.step]
        has_vector = own.any(axis=1)
        projected = torch.from_numpy(own[has_vector] @ projection).to(values)
        values[torch.from_numpy(has_vector).to(values.device)] = projected


def _projection(vectors: np.ndarray, dim: int) -> np.ndarray:
    """The [length, dim] matrix that best keeps the vectors' dot products, at a mean square norm of 1.

    Longer vectors keep their `dim` principal components, and shorter ones are padded with zeros. The scale
    makes vectors of any source about as large as trained embeddings.
    """
    length = vectors.shape[1]
    squares, count = np.zeros((length, length)), 0
    for piece in np.array_split(vectors, vectors.size // PIECE_VALUES + 1):
        squares += piece.T.astype(float) @ piece
        count += np.count_nonzero(piece.any(axis=1))
    axes = np.eye(length, dim) if length <= dim else np.linalg.eigh(squares)[1][:, ::-1][:, :dim]
    return np.asarray(axes / np.sqrt(np.trace(axes.T @ squares @ axes) / count or 1.0), np.float32)
