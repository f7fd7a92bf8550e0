"""Telling whether a column holds vectors, such as pretrained embeddings."""

from collections import Counter
from typing import Any

import numpy as np

from ctrflow.config.features import MAX_VECTOR_LENGTH
from ctrflow.data.inference.sample import MAX_BAD_SHARE
from ctrflow.data.types.vector import parse_vector
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column

# Text without brackets needs this many numbers to be a vector, since 1,234.5 and 1 234,5 are single numbers.
MIN_BARE_LENGTH = 4
# A list of whole numbers needs this many, and some negative ones, to pass as a quantised embedding.
MIN_WHOLE_LENGTH = 8


def read_vectors(name: str, values: list[Any]) -> list[np.ndarray | None] | None:
    """Returns each row's vector, or None if the column holds something else, such as bags of ids.

    `values` are the raw values of the sampled rows. A row gets None if its value is null, cannot be parsed,
    or has another length than most. A vector that is returned may hold NaN.
    """
    column = Column(name=name, role="vector")
    vectors: list[np.ndarray | None] = []
    bad, allowed = 0, MAX_BAD_SHARE * len(values)
    for value in values:
        try:
            vector = parse_vector(column, value)
        except BadValue:
            vector, bad = None, bad + 1
        is_list = isinstance(value, list) or str(value).lstrip(" b'")[:1] in ("[", "{", "(")
        if vector is not None and len(vector) < (2 if is_list else MIN_BARE_LENGTH):
            vector, bad = None, bad + 1
        if bad > allowed:
            return None
        vectors.append(vector)
    if not (lengths := Counter(len(vector) for vector in vectors if vector is not None)):
        return None
    length, count = lengths.most_common(1)[0]
    if lengths.total() - count + bad > MAX_BAD_SHARE * count or length > MAX_VECTOR_LENGTH:
        return None
    vectors = [vector if vector is not None and len(vector) == length else None for vector in vectors]
    # Ids are whole and seldom negative, so fractions or the range of int8 tell a vector from a bag.
    numbers = np.concatenate([vector for vector in vectors if vector is not None])
    numbers = numbers[np.isfinite(numbers) & (numbers != 0)]
    has_fractions = np.count_nonzero(numbers % 1) > len(numbers) / 4
    is_quantised = length >= MIN_WHOLE_LENGTH and np.count_nonzero(numbers < -1) > len(numbers) / 10
    return vectors if has_fractions or (is_quantised and np.abs(numbers).max() <= 128) else None
