"""Features that go on from earlier ones."""

from collections import Counter

import numpy as np
import pytest

from ctrflow.config.features import FeaturesConfig
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.storage.arrow_files import read_table
from ctrflow.data.storage.keyed_table import KEY, KeyedTable
from ctrflow.data.storage.partitions import write_partition
from ctrflow.data.values.columns import feature_columns, label_column
from ctrflow.features.batches import Batches
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.engines import load_engine
from ctrflow.features.fitting import vocabulary_stats
from ctrflow.features.fitting.fit import SCRATCH, fit
from ctrflow.features.fitting.growth import EarlierFeatures, origins
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS, count_unknown
from ctrflow.features.operators.tally import folds_of
from ctrflow.features.state import STATE, FittedFeatures, coder_stem, statistic_path
from ctrflow.workers import Workers
from tests.features.fitting import DATA, ENGINES


class Lineage:
    def __init__(self, root, engine="polars"):
        self._root, self._engine, self.earlier = root, load_engine(engine), None

    def fit(self, rows, **features):
        config = FeaturesConfig(**features)
        self._columns, label = feature_columns(config, DATA), label_column(DATA)
        for name in (STATE, VOCABULARY_STATS, SCRATCH):
            (self._root / str(number := self.earlier.retrains + 1 if self.earlier else 0) / name).mkdir(
                parents=True
            )
        folder, size = self._root / str(number), len(next(iter(rows.values())))
        table, paths = (
            read_rows({"clicked": [0] * size} | rows, [label, *self._columns]),
            [folder / "0", folder / "1"],
        )
        for path, half in zip(paths, (table[: size // 2], table[size // 2 :]), strict=True):
            write_partition(half, path)
        fit(unfitted(config, self._columns), [label], Batches.of(paths), self._engine, folder, self.earlier)
        if not self.earlier:
            count_unknown(folder / STATE, paths, folder / VOCABULARY_STATS, Workers())
        self.earlier, self.features = (
            EarlierFeatures(folder / STATE, folder / VOCABULARY_STATS, number),
            FittedFeatures.read(folder / STATE),
        )
        return (
            KeyedTable(coder_stem(folder / STATE, 0)).table[KEY].to_pylist()
            if features.get("categorical")
            else None
        )

    def encode(self, **rows):
        return Encoder(self.earlier.state).encode(read_rows(rows, self._columns))

    def origins(self):
        return [array.tolist() for array in origins(self.earlier.vocabulary_stats, self.features, 0)]


@pytest.mark.parametrize("engine", ENGINES)
def test_known_values_keep_their_rows_and_new_ones_add_up_over_retrains(tmp_path, engine):
    line = Lineage(tmp_path, engine)
    assert line.fit({"x": list("aaabbc")}, categorical=["x"]) == ["a", "b"]
    assert line.fit({"x": list("bbbbacd")}, categorical=["x"]) == ["a", "b", "c"]
    assert line.origins() == [[0, 1, 2, 3, 4, 2], [False] * 5 + [True]]
    assert line.fit({"x": list("bbe")}, categorical=["x"]) == ["a", "b", "c"]
    assert line.fit({"x": list("db")}, categorical=["x"]) == ["a", "b", "c", "d"]
    assert line.encode(x=["d", "e", None]).ids.ravel().tolist() == [6, 2, 1]


def test_only_the_latest_long_values_wait_to_be_admitted(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary_stats, "MAX_WAITING_BYTES", 10_000)
    monkeypatch.setattr(vocabulary_stats, "_MIN_UNMERGED_BYTES", 0)
    line, values = Lineage(tmp_path), [f"{n:01000}" for n in range(60)]
    for day in (values[:40], values[40:]):
        line.fit({"x": day}, categorical=["x"])
        waiting = read_table(vocabulary_stats.waiting_path(line.earlier.vocabulary_stats, 0))[KEY].to_pylist()
        assert len(waiting) == 10
        assert set(waiting) <= set(day[-20:])


def test_under_the_cap_the_stalest_go_first_and_among_them_the_rarest(tmp_path):
    line, capped = Lineage(tmp_path), {"x": {"max_size": 4}}
    assert line.fit({"x": list("aaaaabbbbcccdd")}, categorical=capped) == list("abcd")
    assert line.fit({"x": list("dee")}, categorical=capped) == list("abde")
    assert line.origins()[0] == [0, 1, 2, 3, 4, 6, 2]
    assert line.fit({"x": list("bffgg")}, categorical=capped) == list("bdfg")
    assert line.fit({"x": list("bbbhhg")}, categorical={"x": {"max_size": 2}}) == list("bh")


def test_a_click_cannot_make_its_own_item_known_through_a_shared_vocabulary(tmp_path):
    line, shared = (
        Lineage(tmp_path),
        {"categorical": ["item"], "multi_hot": {"history": {"vocabulary": "item"}}},
    )
    assert line.fit({"item": ["a", "a"], "history": ["", ""]}, **shared) == ["a"]
    rows = {"item": ["clicked", "a", "a"], "history": ["old", "old|clicked", "clicked"]}
    assert line.fit(rows, **shared) == ["a", "old"]
    assert line.fit({"item": ["a", "a"], "history": ["clicked"] * 2}, **shared) == ["a", "old"]


def test_scalers_and_edges_are_frozen(tmp_path):
    line, dense = Lineage(tmp_path), {"x": {"buckets": 4}}
    line.fit({"x": list(range(100))}, dense=dense)
    before = line.features
    line.fit({"x": list(range(5000, 5100))}, dense=dense)
    assert line.features == before


@pytest.mark.parametrize("seed", range(3))
def test_counts_and_click_rates_are_those_of_one_fit_on_all_rows(tmp_path, seed):
    rng, options = np.random.default_rng(seed), {"x": {"min_count": 1, "count": True, "target": True}}
    days = [
        {
            "x": rng.integers(10 * day, 30 + 10 * day, 200).tolist(),
            "clicked": rng.integers(2, size=200).tolist(),
        }
        for day in range(3)
    ]
    line, once = Lineage(tmp_path / "line"), Lineage(tmp_path / "once")
    for day in days:
        line.fit(day, categorical=options)
    everything = {name: [value for day in days for value in day[name]] for name in days[0]}
    once.fit(everything, categorical=options)
    np.testing.assert_allclose(
        line.encode(x=list(range(60))).dense, once.encode(x=list(range(60))).dense, atol=1e-6
    )
    stored = KeyedTable(coder_stem(line.earlier.state, 0)).table.to_pylist()
    assert {int(row[KEY]): row["count"] for row in stored} == Counter(everything["x"])


def test_a_new_rows_own_label_is_no_part_of_its_click_rate(tmp_path):
    rates = []
    for label in (0, 1):
        line, options = Lineage(tmp_path / str(label)), {"x": {"target": True}}
        line.fit({"x": ["a", "a", "b", "b"], "clicked": [1, 1, 0, 0]}, categorical=options)
        line.fit({"x": ["a", "b"], "clicked": [label, 0]}, categorical=options)
        rates.append(np.load(statistic_path(line.earlier.state.parent / SCRATCH, 0))[folds_of(0, 1)[0], 3])
    assert rates[0] == rates[1] > 0
