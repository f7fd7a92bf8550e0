"""Reading the pretrained vectors from which a vocabulary's embedding table starts."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.config.features import FeaturesConfig, PretrainedConfig
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.locations import find_files
from ctrflow.data.sources.vector_lengths import SAMPLE_VECTORS, vector_lengths
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.keyed_table import ABSENT, KeyedTable
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError, quote
from ctrflow.features.operators import Vocabulary
from ctrflow.features.state import STATE, FittedFeatures, coder_stem
from ctrflow.memory_maps import new_mapped

log = logging.getLogger(__name__)


def pretrained_path(stage: Path, coder: int) -> Path:
    """Returns the path of a coder's [ids, length] float32 vectors. An id that has none has zeros."""
    return stage / f"pretrained-{coder}.npy"


def pretrained_files(config: FeaturesConfig) -> dict[str, tuple[PretrainedConfig, list[DataFile]]]:
    """Returns the options and the files of each column that has pretrained vectors, by its name."""
    wanted = ((name, options.pretrained) for name, options in config.id_columns.items())
    return {name: (own, find_files(own.path, Path())) for name, own in wanted if own}


def write_pretrained(name: str, config: PretrainedConfig, files: Sequence[DataFile], stage: Path) -> None:
    """Writes the vectors of the ids in the vocabulary of the column `name`, which `stage` has fitted."""
    features = FittedFeatures.read(stage / STATE)
    column, coder = next((one.columns[0], one.coder) for one in features.coded if one.name == name)
    vocabulary, known = features.coders[coder], KeyedTable(coder_stem(stage / STATE, coder))
    assert isinstance(vocabulary, Vocabulary)
    key = Column(name=config.key or name, role="categorical", nulls=column.nulls)
    vector = Column(name=config.vector, role="vector")
    RawFile(files[0], config, [key.name, vector.name]).require([key, vector])
    lengths = Counter(islice(vector_lengths([(file, config) for file in files], vector, 0), SAMPLE_VECTORS))
    vector = vector.model_copy(update={"length": max(lengths, key=lengths.__getitem__, default=1)})
    assert vector.length
    vectors = new_mapped(pretrained_path(stage, coder), (vocabulary.rows, vector.length), np.float32)
    is_found = np.zeros(vocabulary.size, bool)
    for file in files:
        for table, numbers in RawFile(file, config, [key.name, vector.name]).read([key, vector]):
            keys, cells = whole(table[key.key]).cast(pa.string()).fill_null(""), whole(table[vector.key])
            rows = known.find(keys)
            kept = np.flatnonzero((rows != ABSENT) & cells.is_valid().to_numpy(zero_copy_only=False))
            is_first = np.isin(np.arange(len(kept)), np.unique(rows[kept], return_index=True)[1])
            for place in kept[is_found[rows[kept]] | ~is_first][:1]:
                error = InputError(f"{quote(keys[place].as_py())} has a vector already.", "Keep one.")
                raise error.at(str(file), int(numbers[place]), key.name)
            is_found[rows[kept]] = True
            found = cells.take(kept).flatten().to_numpy(zero_copy_only=False).reshape(-1, vector.length)
            vectors[vocabulary.first_known + rows[kept]] = np.nan_to_num(found)
    if not is_found.any():
        raise InputError(
            f"{files[0]} has a vector for none of the {vocabulary.size:,} known values of {quote(name)}.",
            "Check the key and the vector under pretrained.",
        )
    vectors.flush()
    log.info(
        "%-9s %s of %s ids of %s are pretrained", "", f"{is_found.sum():,}", f"{len(is_found):,}", quote(name)
    )
