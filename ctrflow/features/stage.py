"""The features stage: fit on the training rows, and encode every part into shards."""

import logging
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.schema import CategoricalOptions, FeaturesConfig
from ctrflow.data.columns import Column, feature_columns
from ctrflow.data.parts import PARTS
from ctrflow.data.split import SplitSummary, partitions, read_part
from ctrflow.errors import InputError, quote
from ctrflow.features.shards import Shard, write_shard
from ctrflow.features.state import STATE, DenseFeature, FittedFeatures, SparseFeature
from ctrflow.stages import run_stage

log = logging.getLogger(__name__)


def encode_data(split: Path, config: FeaturesConfig) -> Path:
    """A folder with the fitted state, and the shards of each part."""

    def build(folder: Path) -> None:
        from ctrflow.features.nvtabular_engine import NVTabularEngine  # slow to import, and optional

        label = SplitSummary.read(split).label
        (folder / STATE).mkdir()
        # Not under `folder`: NVTabular would take brackets or colons in its path for a glob or a URL.
        with tempfile.TemporaryDirectory(prefix="ctrflow-") as scratch:
            engine = NVTabularEngine(unfitted(config), Path(scratch))
            engine.fit(partitions(split, "train"), folder / STATE)
            _warn_of_unsplit_bags(next(read_part(split, "train")), config)
            for part in PARTS:
                for number, table in enumerate(read_part(split, part)):
                    write_shard(
                        Shard(engine.transform(table), table[label.key].to_numpy()), folder, part, number
                    )

    return run_stage("features", [split, config], build)


def require_engine() -> None:
    if find_spec("nvtabular") is None:
        where = "" if sys.version_info < (3, 12) else " under Python 3.11, the last that NVTabular runs on"
        raise InputError(f"Preprocessing needs NVTabular. Install ctrflow with its [nvtabular] extra{where}.")


def _warn_of_unsplit_bags(table: pa.Table, config: FeaturesConfig) -> None:
    for column in feature_columns(config):
        if column.role == "multi_hot" and pc.max(pc.list_value_length(table[column.key])).as_py() < 2:
            message = "Warning: no bag of %s holds two ids. If %s does not separate them, set its separator."
            log.warning(message, column.name, quote(column.separator))


def unfitted(config: FeaturesConfig) -> FittedFeatures:
    column = {column.name: column for column in feature_columns(config)}

    def sparse(columns: tuple[Column, ...], options: CategoricalOptions) -> SparseFeature:
        return SparseFeature(columns=columns, **options.model_dump(exclude={"separator"}))

    return FittedFeatures(
        dense=tuple(
            DenseFeature(column=column[name], fill=o.fill, log=o.log) for name, o in config.dense.items()
        ),
        sparse=(
            *(sparse((column[name],), options) for name, options in config.categorical.items()),
            *(
                sparse(tuple(column[name] for name in cross), CategoricalOptions())
                for cross in config.crosses
            ),
            *(sparse((column[name],), options) for name, options in config.multi_hot.items()),
        ),
    )
