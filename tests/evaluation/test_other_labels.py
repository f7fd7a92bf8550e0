"""Regression tests for faults in the gate, the monitor and the search with several labels and vectors."""

from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.promotion import PromotionConfig
from ctrflow.config.schema import Config
from ctrflow.data.readers.frames import read_rows
from ctrflow.evaluation.drift.baseline import ScoredTable
from ctrflow.evaluation.gate.judge import History, judge
from ctrflow.tasks import monitoring, pipelines
from ctrflow.training.resolving import resolve_config
from tests.synthetic import run_stages
from tests.videos import SETTINGS, TITLES, video_log, video_table, write_project


def test_a_side_tables_vector_of_another_length_needs_approval(tmp_path, videos):
    settings = write_project(tmp_path, video_log(8000, seed=1, start=6000))
    pq.write_table(video_table(np.hstack([TITLES, TITLES[:, :2]])), tmp_path / "videos.parquet")
    longer = run_stages(resolve_config(Config.model_validate(settings), tmp_path), tmp_path, None)
    history = History(other_decays={"Liked": 0.001})
    found = judge(
        longer.bundle,
        videos.bundle,
        longer.source,
        longer.split,
        PromotionConfig(margin="9%"),
        history=history,
    )
    assert found.outcome == "waiting", found.reason
    assert 'takes "title" with another length' in found.reason
    assert {check.title: check for check in found.checks}["decay of liked"].figures["decay_before"] == 0.001


def test_the_monitor_finds_the_champions_labels_after_the_config_has_reordered_them(videos):
    log, bundle = video_log(2000, seed=9), Bundle(videos.bundle)
    scored = ScoredTable.of(bundle, read_rows(log, bundle.signature.inputs))
    labels = {name: log[name].to_numpy().astype(np.int8) for name in ("finished", "clicked")}
    config = Config.model_validate(SETTINGS | {"data": SETTINGS["data"] | {"label": list(labels)}})
    clicked, finished, liked = monitoring._measure_aucs(
        SimpleNamespace(written=config), bundle, scored, labels, None
    )
    assert (clicked.clicks, finished.clicks, liked) == (
        labels["clicked"].sum(),
        labels["finished"].sum(),
        None,
    )


def test_a_search_fills_in_options_that_the_config_leaves_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(pipelines, "resolve_config", lambda config, base: config)
    config = Config.model_validate(SETTINGS | {"model": {"type": "mine:Net", "options": None}})
    tuned = pipelines.Pipeline(config, tmp_path / "ads.yaml").tuned({"model.options.width": 4})
    assert tuned.model.read_options().options == {"width": 4}
