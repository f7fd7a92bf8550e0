"""A column as a request's compiled check reads it."""

import numpy as np

from ctrflow.features.encoder.requests import RequestReader


def read_as_request(column, cells):
    reader = RequestReader([column], [column], [])
    found = reader.read(reader.select({column.name: cells}))

    def text(span):
        return found.text[span[0] : span[1]].tobytes().decode() or None

    if column.role == "categorical":
        values = [text(span) for span in found.spans[0]]
    elif column.role == "multi_hot":
        values = [[text(span) for span in found.items[first:stop]] for first, stop in found.spans[0]]
    else:
        values = [None if np.isnan(number) else number for number in found.numbers[0].tolist()]
    assert found.nulls[0] == sum(value in (None, []) for value in values)
    return values
