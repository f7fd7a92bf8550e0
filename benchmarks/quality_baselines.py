"""Logistic regression, LightGBM and CatBoost on ctrflow's split, each tuned on the validation rows.

They take the checked raw values, so nothing that ctrflow's features do helps or harms them. They get the
same live counters. Of a live history they get the newest ids, their age, and the labels' means over several
lengths, since a tree cannot take a sequence.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ctrflow.config.item_details import AGE_STEPS
from ctrflow.config.schema import Config
from ctrflow.data.splitting.assignment import PARTS, Part
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.values.columns import feature_columns, label_column
from ctrflow.features.operators import Calendar
from ctrflow.features.operators.coder import NULL

MAX_TREES, PATIENCE = 2000, 50
FEW_IDS = 100  # CatBoost gets this many of the bags' ids, and LightGBM may leave out the columns with more
NEWEST_IDS, LABEL_SPANS = 2, (1, 2, 3, 5, 10, 20, 1000)  # of a history

Scorer = Callable[[slice], np.ndarray]  # gives the scores of some rows


class Rows(NamedTuple):
    labels: np.ndarray
    numbers: np.ndarray  # [rows, dense columns], with NaN for null
    codes: np.ndarray  # [rows, categorical columns]; 0 is a value that the train rows lack
    bags: sparse.csr_matrix  # [rows, the items of all bags]
    parts: dict[Part, slice]

    @property
    def learning_rate(self) -> float:
        """LightGBM's. Large data takes a higher one, or it would need more than MAX_TREES."""
        return 0.1 if len(self.labels) > 700_000 else 0.05

    def auc(self, score: Scorer, part: Part) -> float:
        return float(roc_auc_score(self.labels[self.parts[part]], score(self.parts[part])))


class Tuned(NamedTuple):
    settings: str
    auc: float


Candidates = Iterator[tuple[str, Scorer]]  # each with its settings


def tune_baselines(config: Config, split: Path, part: Part, names: Sequence[str]) -> dict[str, Tuned]:
    rows = _read(config, split)

    def best(candidates: Candidates) -> Tuned:
        settings, score = max(candidates, key=lambda candidate: rows.auc(candidate[1], "validation"))
        return Tuned(settings, rows.auc(score, part))

    return {name: best(BASELINES[name](rows)) for name in names}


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


def _lightgbm(rows: Rows) -> Candidates:
    """First four ways to treat the ids, and then other sizes of tree with the best of those."""
    ways = [{"cat_smooth": s, "min_data_per_group": g} for s, g in ((10, 100), (50, 20), (100, 500))]
    found = {}
    for number, way in enumerate([*ways, {}]):
        yield (candidate := _fit_lightgbm(rows, way, 15))
        found[rows.auc(candidate[1], "validation"), -number] = way
    for leaves in (7, 63, 255):
        yield _fit_lightgbm(rows, found[max(found)], leaves)


def _fit_lightgbm(rows: Rows, way: dict[str, int], leaves: int) -> tuple[str, Scorer]:
    """Without a `way` to smooth them, the columns of many ids are left out."""
    import lightgbm

    codes = rows.codes if way else rows.codes[:, rows.codes.max(axis=0, initial=0) <= FEW_IDS]
    inputs = sparse.hstack([*map(sparse.csr_matrix, (codes, rows.numbers)), rows.bags], format="csr")
    fixed = {"objective": "binary", "metric": "auc", "feature_fraction": 0.7, "verbose": -1}
    train, validation = (
        lightgbm.Dataset(inputs[some], rows.labels[some], categorical_feature=list(range(codes.shape[1])))
        for some in (rows.parts["train"], rows.parts["validation"])
    )
    model = lightgbm.train(
        way | fixed | {"num_leaves": leaves, "learning_rate": rows.learning_rate},
        train,
        num_boost_round=MAX_TREES,
        valid_sets=[validation],
        callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
    )
    settings = " ".join(f"{key}={value}" for key, value in way.items()) or "without ids"
    return f"{settings} leaves={leaves} trees={model.best_iteration}", lambda some: model.predict(
        inputs[some]
    )


def _catboost(rows: Rows) -> Candidates:
    """Its click rates of ids come from earlier rows: in the log's order, or in a random one."""
    import catboost

    commonest = np.argsort(-rows.bags.getnnz(axis=0), kind="stable")[:FEW_IDS]
    numbers = np.hstack([rows.numbers, rows.bags[:, commonest].toarray()], dtype=np.float32)
    frame = pd.DataFrame(numbers).join(pd.DataFrame(rows.codes.astype(np.int32)).add_prefix("id "))
    train, validation = (
        catboost.Pool(frame[some], rows.labels[some], list(range(numbers.shape[1], frame.shape[1])))
        for some in (rows.parts["train"], rows.parts["validation"])
    )
    for has_time in (False, True):
        model = catboost.CatBoostClassifier(
            MAX_TREES // 2,
            2 * rows.learning_rate,
            has_time=has_time,
            max_ctr_complexity=2,
            eval_metric="AUC",
            thread_count=int(os.environ.get("OMP_NUM_THREADS", "-1")),
            allow_writing_files=False,
            verbose=False,
        ).fit(train, eval_set=validation, early_stopping_rounds=PATIENCE)
        settings = f"has_time={has_time} trees={model.best_iteration_ + 1}"
        yield settings, lambda some, model=model: model.predict_proba(frame[some])[:, 1]


BASELINES = {"logistic": _logistic_regressions, "lightgbm": _lightgbm, "catboost": _catboost}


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
        elif column.holds_details:
            numbers += _of_details(cells.combine_chunks())
        elif column.live:
            history = cells.combine_chunks()
            values, ends = history.flatten().cast(pa.string()), history.offsets.to_numpy()
            for back in range(1, NEWEST_IDS + 1):
                newest = values.take(pa.array(ends[1:] - back, mask=np.diff(ends) < back))
                codes.append(_codes(newest.to_pylist(), parts["train"]))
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


def _of_details(details: pa.ListArray) -> list[np.ndarray]:
    """The newest item's age, and the main label's mean over each of LABEL_SPANS. An empty history has NaN."""
    codes, offsets = (
        details.flatten().cast(pa.string()).cast(pa.int32()).to_numpy(),
        details.offsets.to_numpy(),
    )
    ends, lengths, clicks = offsets[1:], np.diff(offsets), np.append(0, np.cumsum(codes // AGE_STEPS % 2))
    spans = [np.minimum(lengths, span) for span in LABEL_SPANS]
    means = [(clicks[ends] - clicks[ends - span]) / np.maximum(span, 1) for span in spans]
    return [
        np.where(lengths > 0, values, np.nan) for values in (np.append(0, codes)[ends] % AGE_STEPS, *means)
    ]


def _codes(values: list[object], train: slice) -> np.ndarray:
    known = {value: code for code, value in enumerate(dict.fromkeys(values[train]), 1)}
    return np.array([known.get(value, 0) for value in values])
