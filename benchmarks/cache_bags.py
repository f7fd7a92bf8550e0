"""What the cache benchmarks share: files of bags, and a real bundle whose table is replicated."""

import gzip
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.manifest import Manifest, cache_file, sums_file, table_file
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.cache.clusters import Clusters
from ctrflow.config.schema import Config
from ctrflow.data.storage.keyed_table import KeyedTable, write_keyed_table
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.state import STATE, FittedFeatures, coder_stem

FIRST_KNOWN = 3  # after padding, null and the unknown id


def read_bags(path: Path) -> tuple[Bags, Bags, int]:
    """One bag a line. Returns the even lines, for fitting, the odd ones, and the table's rows."""
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        lines = [np.array(line.split(), np.int32) for line in file]
    bags = Bags.from_lengths(np.concatenate(lines), np.array(list(map(len, lines))))
    train, held_out = (bags.take(np.arange(first, len(lines), 2)) for first in (0, 1))
    return train, held_out, int(bags.indices.max()) + 1


class Replicated(NamedTuple):
    """Copy c of an item has the value c * items + item, and its rows lie together."""

    folder: Path
    held_out: Bags
    id_of: np.ndarray  # each item's id in the first copy
    known: int  # rows of one copy
    copies: int

    def draw(self, rows: int, rng: np.random.Generator) -> tuple[Bags, Bags]:
        """Held-out bags, each on a random copy: as raw values, and as ids."""
        items, offsets = bags = self.held_out.take(rng.integers(len(self.held_out.lengths), size=rows))
        copy, ids = rng.integers(self.copies, size=rows).repeat(bags.lengths), self.id_of[items]
        ids = (ids + (ids >= FIRST_KNOWN) * copy * self.known).astype(np.int32)
        return Bags(copy * len(self.id_of) + items, offsets), Bags(ids, offsets)


def as_batch(bags: Bags) -> RequestBatch:
    return RequestBatch.of([Inputs.stack(len(bags.lengths), [], [], [bags])])


def replicate(
    path: Path, scratch: Path, dim: int, gigabytes: float, budget: float, percents: Sequence[float] = ()
) -> Replicated:
    """The pipeline's stages fit one copy. Its vocabulary, rows, clusters, sums and counts are then tiled."""
    train, held_out, items = read_bags(path)
    original = _build(train, held_out, scratch, dim, budget, percents)
    folder = shutil.copytree(original, scratch / "replicated")
    features, index = FittedFeatures.read(folder / STATE), KeyedTable(stem := coder_stem(folder / STATE, 0))
    values = index.table["value"].cast(pa.int64()).to_numpy().copy()
    known, id_of = len(values), np.full(items, FIRST_KNOWN - 1)
    id_of[values] = FIRST_KNOWN + np.arange(known)
    copies = max(round(gigabytes * 1e9 / (4 * dim * known)), 1)
    shifts, rows = np.arange(copies)[:, None], FIRST_KNOWN + known
    del index

    def tiled(array: np.ndarray, head: int = FIRST_KNOWN) -> np.ndarray:
        return np.concatenate([array[:head], *[array[head:]] * copies])

    write_keyed_table(
        stem, pa.table({"value": pa.array((values + items * shifts).ravel()).cast(pa.string())})
    )
    coder = features.coders[0].model_copy(update={"size": known * copies})
    features.model_copy(update={"coders": (coder,)}).write(folder / STATE)

    def tiled_clusters(one: Clusters) -> Clusters:
        return Clusters(coder.rows, (one.members + known * shifts).ravel(), np.tile(one.sizes, copies))

    def tiled_reads(percent: float | None) -> np.ndarray:
        cached = Traffic(original).reads(0, True, percent)
        return np.append(tiled(cached[:rows]), tiled(cached[rows:], 0))

    tiled_clusters(Clusters.load(original / cache_file(0))).save(folder / cache_file(0))
    for name, head in ((table_file(0), FIRST_KNOWN), (sums_file(0), 0)):
        np.save(folder / name, tiled(np.load(folder / name), head))
    model, traffic = Replicated(folder, held_out, id_of, known, copies), Traffic(folder)
    sampled = 1_000_000 * len(held_out.lengths) // len(held_out.indices)
    _, sample = model.draw(sampled, np.random.default_rng(1))
    traffic.write({0: tiled(traffic.reads(0, False))}, {0: tiled_reads(None)}, {0: sample})
    for percent in percents:
        clusters = tiled_clusters(Traffic(original).clusters(0, rows, percent))
        traffic.add_clusters(percent, {0: clusters}, {0: tiled_reads(percent)})
    os.sync()  # as a published bundle is. Pages that are still dirty cannot become huge ones
    assert Manifest.read(folder).cached_coders == (0,)
    return model


def _build(
    train: Bags, held_out: Bags, scratch: Path, dim: int, budget: float, percents: Sequence[float]
) -> Path:
    """The default model, without its linear part, on the one bag. Its labels are random."""
    from ctrflow.data.profiling.stage import profile_data
    from ctrflow.data.sources.source import Source
    from ctrflow.data.splitting.stage import split_data
    from ctrflow.data.values.columns import feature_columns, run_columns
    from ctrflow.export.cache_stage import build_caches
    from ctrflow.export.stage import export_bundle
    from ctrflow.features.stage import encode_data
    from ctrflow.training.stage import train_model

    os.environ["CTRFLOW_HOME"] = str(scratch / "home")
    indices, offsets = Bags.join([train, held_out])
    labels = np.random.default_rng(0).integers(2, size=len(offsets) - 1)
    table = pa.table({"bag": pa.LargeListArray.from_arrays(offsets, indices), "label": labels})
    pyarrow.parquet.write_table(table, scratch / "bags.parquet")
    config = Config.model_validate(
        {
            "name": "bags",
            "data": {"path": "bags.parquet", "label": "label", "split": [0.5, 0.25, 0.25]},
            "features": {"multi_hot": {"bag": {"min_count": 1}}, "engine": "polars"},
            "model": {"embedding_dim": dim, "linear": False},
            "train": {"max_steps": 10, "device": "cpu"},
            "cache": {"enabled": True, "budget": budget, "gpu_percents": percents},
        }
    )
    split = split_data(Source.open(config.data, scratch), run_columns(config))
    shards = encode_data(split, config.features, feature_columns(config.features, config.data))
    weights = train_model(shards, config.model, config.train)
    caches = build_caches(config, shards, weights)
    return export_bundle(config, split, profile_data(split), shards, weights, caches)
