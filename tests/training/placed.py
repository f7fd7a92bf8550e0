"""Shards with large tables, shared ones and ragged bags, on which placements are compared."""

import numpy as np

from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators import Codes
from ctrflow.features.operators.scaling import DenseFeature
from ctrflow.features.shards.files import Shard, shard_path, write_shard
from ctrflow.features.state import STATE, FittedFeatures, SparseFeature
from tests.training.shards import configs

# No table divides evenly. All ids of "sixes" go to the first of two, three or four processes.
COLUMNS = {"user": 0, "item": 1, "city": 2, "sixes": 3, "history": 1, "tags": 4}
SIZES = (1499, 1201, 3, 601, 905)
SEQUENCES = {"seen": 1, "searches": len(SIZES)}  # the first is a live history
DETAILS = Column(name="details(seen)", role="multi_hot", codes=256, live="any")


def write_placed_shards(folder, sizes=(130, 7, 90, 41), tables=SIZES, with_sequences=False):
    sequences = [
        SparseFeature(
            columns=(Column(name=name, role="multi_hot"),),
            coder=coder,
            pooling="mean",
            last=6,
            is_sequence=True,
        )
        for name, coder in SEQUENCES.items()
    ]
    sequences = [*sequences, SparseFeature(columns=(DETAILS,), coder=len(SIZES) + 1)] * with_sequences
    tables = (*tables, *(803, DETAILS.codes) * with_sequences)
    scaling = {"fill": None, "clip": (None, None), "log": False, "scale": "none"}
    (folder / STATE).mkdir(parents=True)
    FittedFeatures(
        dense=(DenseFeature(column=Column(name="price", role="dense"), **scaling),),
        statistics=(),
        sparse=tuple(
            SparseFeature(
                columns=(Column(name=name, role="categorical" if number < 4 else "multi_hot"),),
                coder=coder,
                pooling="mean" if name == "history" else "sum",
            )
            for number, (name, coder) in enumerate(COLUMNS.items())
        )
        + tuple(sequences),
        coders=tuple(Codes(size=size) for size in tables),
    ).write(folder / STATE)
    rng = np.random.default_rng(0)
    zipf = np.random.RandomState(rng.bit_generator).zipf  # unlike `rng.zipf`, the same in NumPy 1 and 2

    def ids(coder, count):
        """Half are from a few common ones."""
        return (
            2
            + np.where(rng.random(count) < 0.5, zipf(1.5, count), rng.integers(2**31, size=count))
            % tables[coder]
        )

    for part, counts in (("train", sizes), ("validation", (53, 20))):
        (folder / part).mkdir()
        for number, rows in enumerate(counts):
            price, lengths = rng.normal(size=rows), rng.geometric(0.35, (2, rows)) - 1
            bags = [
                Bags.from_lengths(ids(coder, n.sum()), n) for coder, n in zip((1, 4), lengths, strict=True)
            ]
            if with_sequences:
                seen, searches = (rng.geometric(0.35, (2, rows)) - 1).clip(max=6)
                pairs = zip(sequences, (seen, searches, seen), strict=True)
                bags += [Bags.from_lengths(ids(one.coder, n.sum()), n) for one, n in pairs]
            one_hot = [ids(0, rows), ids(1, rows), ids(2, rows), 12 * rng.integers(1, 50, rows)]
            labels = (rng.logistic(size=rows) < price + one_hot[2] - 3).astype(np.int8)
            shard = Shard(
                Inputs.stack(rows, [price], one_hot, bags), labels[:, None], rng.random((rows, 1), np.float32)
            )
            write_shard(shard, shard_path(folder, part, number))
    return folder


def twenty_steps(model=None, **changes):
    """They cross an epoch's short last batch. With a tiny epsilon, Adam would magnify rounding."""
    usual = {"batch_size": 23, "max_steps": 20, "validate_every": 20, "precision": "fp32", "average": False}
    return configs(model, **usual | {"epsilon": 1e-4, "embedding_epsilon": 1e-4} | changes)


def arrays_of(weights):
    """All weights and optimiser state that a training left."""
    from safetensors.numpy import load_file

    found = {path.name: np.load(path) for path in weights.rglob("*.npy")}
    return found | load_file(weights / "dense.safetensors")


def assert_same_weights(ours, expected, tolerance=1e-5):
    ours, expected = arrays_of(ours), arrays_of(expected)
    assert ours.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name], values, rtol=0, atol=tolerance, err_msg=name)
