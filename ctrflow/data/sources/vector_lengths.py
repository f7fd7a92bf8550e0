"""Finding the length of each vector column from the data, where the config does not give it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from ctrflow.config.data import FileFormat
from ctrflow.config.features import MAX_VECTOR_LENGTH
from ctrflow.config.schema import Config
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.types.vector import parse_vector
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError, quote

# A column's length is the commonest among this many vectors, so that one bad row cannot decide it.
SAMPLE_VECTORS = 100


def with_vector_lengths(config: Config, base: Path) -> Config:
    """Returns the config with a `length` for every vector column. `base` is the config's folder."""
    vectors = dict(config.features.vectors)
    unknown = [name for name, options in vectors.items() if options.length is None]
    if not unknown:
        return config
    source = Source.open(config.data, base)
    for name in unknown:
        column = Column(name=name, role="vector", nulls=config.data.nulls)
        lengths = Counter(islice(_lengths(source, column), SAMPLE_VECTORS))
        if not lengths:
            raise InputError(
                f"features.vectors: no file has a column {quote(name)} with a list of numbers in it.",
                "Check the column's name and values.",
            )
        if (length := lengths.most_common(1)[0][0]) > MAX_VECTOR_LENGTH:
            raise InputError(
                f"features.vectors: the vectors of {quote(name)} have {length:,} numbers, and the limit is "
                f"{MAX_VECTOR_LENGTH:,}.",
                "Reduce them first, for instance by PCA.",
            )
        if length == 1:
            raise InputError(
                f"features.vectors: {quote(name)} holds a single number in each row, not a list of numbers.",
                "List the column under dense, or gather a vector's numbers into one column.",
            )
        vectors[name] = vectors[name].model_copy(update={"length": length})
    return config.model_copy(update={"features": config.features.model_copy(update={"vectors": vectors})})


def _lengths(source: Source, column: Column) -> Iterator[int]:
    """Yields the length of each readable vector, first from the side tables and then from the logs."""
    sides = (side for side in source.sides if side.config.take is None or column.name in side.config.take)
    files: list[tuple[DataFile, FileFormat]] = [
        *((file, side.config) for side in sides for file in side.files),
        *((file, source.config) for file in source.logs),
    ]
    return vector_lengths(files, column, source.config.max_bad_rows)


def vector_lengths(
    files: Iterable[tuple[DataFile, FileFormat]], column: Column, max_bad_rows: int
) -> Iterator[int]:
    """Yields the length of each readable vector in those of the files that have the column.

    Bad values are left to whoever reads the files later, and may set their rows aside. Only if no vector at
    all can be read does this raise the first bad value's InputError.
    """
    first_error, has_vector = None, False
    for file, file_format in files:
        if (raw := RawFile(file, file_format, [column.name])).present([column]):
            for rows in raw.raw_rows([column], Quarantine(max_bad_rows)):
                for row, cell in zip(rows.numbers, rows.cells[column.name], strict=True):
                    value = cell.as_py() if isinstance(cell, pa.Scalar) else cell
                    try:
                        numbers = parse_vector(column, value)
                    except BadValue as bad:
                        if first_error is None:
                            first_error = bad.about(quote(value)).at(str(file), int(row), column.name)
                        continue
                    if numbers is not None:
                        has_vector = True
                        yield len(numbers)
    if first_error and not has_vector:
        raise first_error
