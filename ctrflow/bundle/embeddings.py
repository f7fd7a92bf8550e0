"""Reading a column's learnt embeddings back out of a bundle, with the raw ids that they belong to."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.bundle.format.tables import read_tables
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.storage.keyed_table import KEY, KeyedTable
from ctrflow.data.values.columns import fold
from ctrflow.errors import InputError, quote, suggest
from ctrflow.features.operators import Vocabulary
from ctrflow.features.operators.coder import FIRST
from ctrflow.features.operators.codes import Codes
from ctrflow.features.state import CROSS_SEPARATOR, STATE, coder_stem
from ctrflow.wording import unused_name

VECTOR = "vector"


def embedding_table(bundle: Bundle, name: str) -> pa.Table:
    """Returns the known ids of the feature `name`, and their embeddings in the column VECTOR.

    A cross, such as `user x item`, gives a column of ids for each of its columns.
    """
    manifest, sparse = bundle.manifest, bundle.features.sparse
    # A feature may also have a narrow table of linear weights. Its widest table holds the embeddings.
    lookups = sorted(
        [*manifest.lookups, *manifest.sequence_lookups], key=lambda one: manifest.tables[one[1]].dim
    )
    by_name = {
        sparse[feature].name: (sparse[feature], table)
        for feature, table in lookups
        if sparse[feature].columns[0].role in ("categorical", "multi_hot")
        and not sparse[feature].columns[0].holds_details
    }
    if not (found := by_name.get(name) or {fold(n): one for n, one in by_name.items()}.get(fold(str(name)))):
        hint = suggest(str(name), by_name, "These have embeddings")
        raise InputError(f"The model has no embeddings of ids in {quote(name)}. {hint}")
    feature, table = found
    coder = bundle.features.coders[feature.coder]
    if isinstance(coder, Vocabulary):
        vocabulary = KeyedTable(coder_stem(bundle.folder / STATE, feature.coder))
        ids, first = vocabulary.table[KEY], coder.first_known
    elif isinstance(coder, Codes):
        ids, first = pa.array(np.arange(coder.size)).cast(pa.string()), FIRST
    else:
        raise InputError(
            f"{quote(name)} is hashed, so the model does not keep its raw ids.",
            "Train it without the option hash.",
        )
    vectors = read_tables(bundle.folder, manifest)[table].values(first + np.arange(len(ids)))
    columns = {
        column.name: _part_of_cross(ids, place) if feature.is_cross else ids
        for place, column in enumerate(feature.columns)
    }
    columns[unused_name(VECTOR, columns)] = pa.FixedSizeListArray.from_arrays(
        vectors.ravel(), vectors.shape[1]
    )
    return pa.table(columns)


def _part_of_cross(ids: pa.ChunkedArray, place: int) -> pa.ChunkedArray:
    parts = pc.list_element(pc.split_pattern(ids, CROSS_SEPARATOR), place)
    return pc.if_else(pc.equal(parts, ""), None, parts)  # a null was joined as empty text
