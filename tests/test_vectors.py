"""Vector columns from the config to the monitor. tests/data/test_vectors.py covers reading them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import ctrflow
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.operations import MonitorConfig
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.storage import partitions
from ctrflow.evaluation.drift.baseline import Baseline, ScoredTable, read_signals
from ctrflow.evaluation.drift.detection import find_drift
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from tests.bundle.test_gpu import on_device
from tests.features.fitting import ENGINES
from tests.synthetic import WITHOUT_SEQUENCES, encode
from tests.videos import LENGTH, TITLES, VIDEOS, build_videos, configured, video_log

FRESH = video_log(2000, seed=9)


def test_a_vector_ranks_videos_that_the_model_has_no_id_of(videos):
    assert roc_auc_score(FRESH["clicked"], ctrflow.load(videos.bundle).predict(FRESH)) > 0.8


@pytest.mark.parametrize("kind", WITHOUT_SEQUENCES)
def test_each_model_learns_from_vectors_alone(tmp_path, kind):
    changes = {
        "data": {"label": "clicked"},
        "features": {"dense": [], "categorical": ["user"] * (kind == "dlrm")},
    }
    built = build_videos(tmp_path, video_log(3000), model={"type": kind}, **changes)
    scores = ctrflow.load(built.bundle).predict(FRESH)
    assert roc_auc_score(FRESH["clicked"], scores) > 0.75
    np.testing.assert_allclose(on_device(built.bundle).score_rows(FRESH)[:, 0], scores, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_vectors_are_centred_and_share_one_deviation(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 300)
    log = video_log(1000)
    built = encode(configured(tmp_path, log, features={"engine": engine}), tmp_path, None)
    paths = shard_paths(built.shards, "train")
    assert len(paths) > 1
    dense = np.concatenate([read_shard(path).inputs.dense for path in paths])
    raw = TITLES[log["video"].to_numpy()[:800]].astype(np.float64)
    expected = (raw - raw.mean(0)) / np.sqrt(raw.var(0).mean())
    np.testing.assert_allclose(
        FittedFeatures.read(built.shards / STATE).vector_columns(dense)[0], expected, atol=1e-5
    )


def test_a_request_may_bring_its_own_vector_in_any_form(videos):
    model, rows = ctrflow.load(videos.bundle), FRESH[:4].select(["video", "user", "seconds"])
    expected, columns, titles = model.predict(rows), rows.to_pydict(), TITLES[rows["video"].to_numpy()]
    unknown = columns | {"video": [VIDEOS + 1]}
    for given in (
        columns,
        rows.to_pylist(),
        columns | {"title": [None]},
        unknown | {"title": titles},
        unknown | {"title": [str(title.tolist()) for title in titles]},
        pd.DataFrame(columns | {"video": -1, "title": list(titles)}),
        columns | {"video": [-1, *columns["video"][1:]], "title": [titles[0], None, [], None]},
    ):
        np.testing.assert_allclose(model.predict(given), expected, atol=1e-6)
    shared = model.predict(columns | {"title": titles[:1]})
    np.testing.assert_allclose(shared, model.predict(columns | {"video": columns["video"][:1]}), atol=1e-6)


def test_a_missing_vector_scores_as_the_mean_vector_does(videos):
    bundle, row = Bundle(videos.bundle), {"video": "new", "user": 1, "seconds": 20}
    mean = list(bundle.features.vectors[0].mean)
    np.testing.assert_allclose(*bundle.score_rows([row, row | {"title": mean}]), atol=1e-6)
    assert np.isfinite(bundle.score_rows([row | {"title": [9e37] * LENGTH}])).all()


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda titles: titles, None),
        (lambda titles: titles * np.where(np.arange(LENGTH) % 2, 1, -1), "distances"),  # the norms stay
        (lambda titles: titles + np.float32(0.5) * np.sign(np.arange(LENGTH) - 8.5), "distances"),
        (lambda titles: [None if n % 3 else title for n, title in enumerate(titles)], "nulls"),
    ],
)
def test_the_monitor_sees_vectors_from_another_embedding_model(videos, change, kind):
    bundle, titles = Bundle(videos.bundle), change(TITLES[FRESH["video"].to_numpy()])
    columns = FRESH.to_pydict() | {"video": ["new"] * len(FRESH), "title": titles}
    scored = ScoredTable.of(
        bundle, read_rows(columns, bundle.signature.inputs, bundle.signature.optional_inputs)
    )
    drift = find_drift(Baseline.read(videos.bundle), read_signals(bundle, scored), None, MonitorConfig())
    found = {finding.kind for finding in drift.drifted if finding.column == "title"}
    assert kind in found if kind else not drift.drifted
