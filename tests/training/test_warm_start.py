"""On a GPU these run with the Triton kernels."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch

from ctrflow import InputError
from ctrflow.bundle.format.manifest import SEEN_ROWS, table_file
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import Config
from ctrflow.errors import NewerFormatError
from ctrflow.evaluation.gate.judge import judge
from ctrflow.export.stage import export_bundle
from ctrflow.training.loop.trainer import Trainer
from ctrflow.training.planner.hardware import pick_device
from ctrflow.training.report import OPTIMIZER, TrainingReport, WarmStart
from ctrflow.training.stage import train_model
from tests.synthetic import build, click_log, continued, hand_over, settings
from tests.training.shards import configs, write_shards
from tests.training.test_trainer import weights_after


@pytest.mark.parametrize("rule", ["rowwise_adagrad", "adagrad", "adam", "momentum", "sgd"])
def test_a_warm_start_takes_the_steps_that_the_earlier_training_would_have(tmp_path, rule):
    shards, folder = write_shards(tmp_path / "shards"), tmp_path / "weights"
    model, config = configs(embedding_optimizer=rule, epochs=1, average=False, precision="fp32")
    first = Trainer(shards, shards, model, config, pick_device(config))
    folder.mkdir()
    first.fit(folder, tmp_path / "checkpoints")
    start = WarmStart(folder, folder, folder / OPTIMIZER, TrainingReport.read(folder))

    def resumed(start):
        return weights_after(Trainer(shards, shards, model, config, pick_device(config), start), 5)

    torch.testing.assert_close(resumed(start), expected := weights_after(first, 5), rtol=0, atol=1e-6)
    assert (resumed(start._replace(optimizer=tmp_path)) - expected).abs().max() > 1e-3


def with_users(log, users):
    return log.set_column(1, "user", pa.array(users))


@pytest.mark.parametrize("tables", ["fp32", "int8"])
def test_vectors_follow_their_values_through_admission_and_eviction(tmp_path, tables):
    """Users 0 to 39 are known. Then 0 to 19 come again, with 20 new ones, and there is room for 50."""
    changes = {
        "data": {"path": "*.csv", "time": "time", "split": {"validation": 0.01, "test": 0.01}},
        "features": {"categorical": {"user": {"max_size": 50}}, "engine": "polars"},
        "train": {"epochs": 1, "device": "auto"},
        "serving": {"tables": tables},
    }
    log = click_log()
    first = build(tmp_path, with_users(log, np.where(np.arange(4000) < 3900, log["user"], 0)), **changes)
    later = click_log(2000, seed=1, start=4000)
    users = later["user"].to_numpy()
    pyarrow.csv.write_csv(with_users(later, np.where(users < 20, users, users + 100)), tmp_path / "later.csv")
    second = continued(parent := hand_over(first), tmp_path, **changes)

    def vectors(built, users):
        ids = Bundle(built.bundle).encode_rows({"user": users, "price": [1], "tags": [""]}).ids[:, 0]
        return ids, np.load(built.weights / table_file(0))[ids]

    (ids, after), (_, before) = (vectors(built, list(range(20, 40))) for built in (second, first))
    assert (ids == 2).sum() == 10  # evicted, and so unknown
    np.testing.assert_array_equal(after[ids > 2], before[ids > 2])
    assert (vectors(second, list(range(120, 140)))[0] > 2).all()
    learnt = [vectors(built, list(range(20)))[1].ravel() for built in (first, second)]
    assert 0.5 < np.corrcoef(learnt)[0, 1] < 1
    assert hand_over(second, parent).handover.retrains == 1


@pytest.fixture(scope="module")
def lineage(tmp_path_factory):
    """Without a time column."""
    folder, changes = (
        tmp_path_factory.mktemp("lineage"),
        {"data": {"path": "*.csv"}, "features": {"engine": "polars"}},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        first = build(folder, click_log(), **changes)
        pyarrow.csv.write_csv(click_log(seed=1), folder / "a-late-name.csv")
        return first, (parent := hand_over(first)), continued(parent, folder, **changes)


def test_weights_are_kept_only_after_whole_epochs(lineage):
    assert [check.epoch for check in TrainingReport.read(lineage[2].weights).history] == [1, 2, 3, 4]
    config = lineage[2].config
    few = train_model(
        lineage[2].shards, config.model, config.train.model_copy(update={"max_steps": 5}), lineage[1].start
    )
    assert [check.epoch for check in TrainingReport.read(few).history] == [1]


def test_the_gate_counts_every_new_test_row_and_later_knows_the_whole_lineage(lineage):
    first, _, second = lineage
    verdict = judge(second.bundle, first.bundle, second.source, second.split, second.config.promotion)
    assert verdict.figures["rows"] == 480 - 1  # one equals a trained row by chance
    before, after = (np.load(built.bundle / SEEN_ROWS) for built in (first, second))
    assert (len(after), np.isin(before, after).all(), (after[1:] >= after[:-1]).all()) == (
        3600 + 4320,
        True,
        True,
    )
    # A run from scratch on the first file: the retrained champion has learnt all of its test rows.
    verdict = judge(first.bundle, second.bundle, first.source, first.split, first.config.promotion)
    assert (verdict.outcome, verdict.figures["rows"]) == ("inconclusive", 0)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        (
            {
                "train": {"optimizer": "sgd"},
                "features": {"categorical": {"user": {"max_size": 9}, "city": {}}},
            },
            [],
        ),
        ({"model": {"embedding_dim": 4}, "data": {"time": "time"}}, ["label or time", "model"]),
        ({"features": {"dense": {"price": {"log": False}}}}, ["features"]),
    ],
)
def test_what_in_a_config_rules_a_warm_start_out(lineage, changes, parts):
    assert lineage[1].changes(Config.model_validate(settings(**changes))) == parts


def test_the_size_chosen_for_large_data_is_kept_unless_another_is_written(lineage, monkeypatch):
    monkeypatch.setattr("ctrflow.training.stage.LARGE_DATA_ROWS", 1)
    config = lineage[0].config
    weights = train_model(lineage[0].shards, config.model, config.train.model_copy(update={"max_steps": 1}))
    first = lineage[0]
    bundle = export_bundle(config, first.split, first.profile, first.shards, weights, first.caches)
    parent = hand_over(replace(first, weights=weights, bundle=bundle))
    assert (parent.start.report.model.cross_layers, parent.changes(config)) == (2, [])
    assert parent.changes(Config.model_validate(settings(model={"cross_layers": 1}))) == ["model"]


def test_a_newer_handover_is_refused_before_any_file_is_compared(lineage, tmp_path):
    copy = replace(lineage[1], folder=shutil.copytree(lineage[1].folder, tmp_path / "copy"))
    (copy.folder / "handover.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(NewerFormatError, match=r"handover\.json has format 99.*Upgrade"):
        _ = copy.past


def test_a_damaged_handover_is_refused(lineage, tmp_path):
    parent = lineage[1]
    parent.verify()
    copy = replace(parent, folder=shutil.copytree(parent.folder, tmp_path / "copy"))
    (copy.folder / "trained-rows.npy").write_bytes(b"")
    with pytest.raises(InputError, match=r"trained-rows\.npy fails its checksum.*ctrflow run"):
        copy.verify()
