"""Logistic regression and LightGBM on the rows of ctrflow's split, each tuned on the validation rows.

They take the checked raw values, so nothing that ctrflow's features do helps or harms them.
"""

from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ctrflow.config.schema import Config
from ctrflow.data.splitting.assignment import PARTS, Part
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.values.columns import feature_columns, label_column
from ctrflow.features.operators import Calendar
from ctrflow.features.operators.coder import NULL


class Rows(NamedTuple):
    labels: np.ndarray
    numbers: np.ndarray  # [rows, dense columns], with NaN for null
    codes: np.ndarray  # [rows, categorical columns]; 0 is a value that the train rows lack
    bags: sparse.csr_matrix  # [rows, the items of all bags]
    parts: dict[Part, slice]


class Tuned(NamedTuple):
    settings: str
    auc: float


Candidates = Iterator[tuple[str, Callable[[slice], np.ndarray]]]  # settings, and the scores of some rows


def tune_baselines(config: Config, split: Path, part: Part) -> dict[str, Tuned]:
    rows = _read(config, split)

    def best(candidates: Candidates) -> Tuned:
        def auc(score: Callable[[slice], np.ndarray], part: Part) -> float:
            return float(roc_auc_score(rows.labels[rows.parts[part]], score(rows.parts[part])))

        settings, score = max(candidates, key=lambda candidate: auc(candidate[1], "validation"))
        return Tuned(settings, auc(score, part))

    return {"logistic": best(_logistic_regressions(rows)), "lightgbm": best(_boosted_trees(rows))}


def _logistic_regressions(rows: Rows) -> Candidates:
    """Over one-hot ids, and each number both by its scaled logarithm and by its quantile."""
    train, logs = rows.parts["train"], np.sign(rows.numbers) * np.log1p(np.abs(rows.numbers))
    scaled = np.nan_to_num(StandardScaler().fit(logs[train]).transform(logs)) if logs.size else logs
    for bins in (10, 40) if logs.size else (0,):
        ids = np.column_stack([rows.codes, *(_quantiles(values, train, bins) for values in logs.T)])
        one_hot = [OneHotEncoder().fit_transform(ids)] if ids.size else []
        inputs = sparse.hstack([*one_hot, rows.bags, sparse.csr_matrix(scaled)], format="csr")
        for c in (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10):
            model = LogisticRegression(C=c, solver="newton-cg").fit(inputs[train], rows.labels[train])
            yield (
                f"C={c}" + f" bins={bins}" * bool(bins),
                lambda some, model=model, inputs=inputs: model.decision_function(inputs[some]),
            )


def _quantiles(values: np.ndarray, train: slice, bins: int) -> np.ndarray:
    edges = np.nanquantile(values[train], np.arange(1, bins) / bins)
    return np.where(np.isnan(values), -1, np.searchsorted(edges, values))


def _boosted_trees(rows: Rows) -> Candidates:
    inputs = sparse.hstack([*map(sparse.csr_matrix, (rows.codes, rows.numbers)), rows.bags], format="csr")
    categorical = list(range(rows.codes.shape[1]))
    for leaves, (smoothing, group) in product((15, 63), ((10, 100), (50, 20))):
        chosen = {"num_leaves": leaves, "cat_smooth": smoothing, "min_data_per_group": group}
        fixed = {"objective": "binary", "metric": "auc", "learning_rate": 0.05, "feature_fraction": 0.7}
        train, validation = (
            lightgbm.Dataset(inputs[some], rows.labels[some], categorical_feature=categorical)
            for some in (rows.parts["train"], rows.parts["validation"])
        )
        model = lightgbm.train(
            chosen | fixed | {"verbose": -1},
            train,
            num_boost_round=2000,
            valid_sets=[validation],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        settings = " ".join(f"{key}={value}" for key, value in chosen.items())
        yield (
            f"{settings} trees={model.best_iteration}",
            lambda some, model=model: model.predict(inputs[some]),
        )


def _read(config: Config, split: Path) -> Rows:
    table, sizes = pa.concat_tables(read_part(split, *PARTS)), SplitSummary.read(split).rows
    ends = np.cumsum([sizes[part] for part in PARTS]).tolist()
    parts = {part: slice(end - sizes[part], end) for part, end in zip(PARTS, ends, strict=True)}
    numbers, codes, bags = [np.empty((len(table), 0))], [np.empty((len(table), 0))], []
    for column in feature_columns(config.features, config.data):
        cells = table[column.key]
        if column.role == "dense":
            numbers.append(cells.to_numpy())
        elif column.role == "categorical":
            codes.append(_codes(cells.cast(pa.string()).to_pylist(), parts["train"]))
        elif column.role == "multi_hot":
            items = cells.to_pylist()
            bags.append(CountVectorizer(analyzer=list).fit(items[parts["train"]]).transform(items))
        else:
            time = config.features.times[column.name]
            for part in time.parts:
                ids = Calendar(part=part, zone=time.zone).load(split).of_numbers(cells.to_numpy()).tolist()
                codes.append(_codes([None if n == NULL else n for n in ids], parts["train"]))
    all_bags = sparse.hstack([sparse.csr_matrix((len(table), 0)), *bags], format="csr")
    labels = table[label_column(config.data).key].to_numpy()
    return Rows(labels, np.column_stack(numbers), np.column_stack(codes), all_bags, parts)


def _codes(values: list[object], train: slice) -> np.ndarray:
    known = {value: code for code, value in enumerate(dict.fromkeys(values[train]), 1)}
    return np.array([known.get(value, 0) for value in values])
