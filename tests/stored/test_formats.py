"""What a release has stored opens in every later one. Fix a failure here in the code, not in an example."""

import json
import logging
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

import ctrflow
from ctrflow.bundle.format.manifest import Manifest, checksums
from ctrflow.bundle.scoring import Bundle
from ctrflow.evaluation.drift import window
from ctrflow.kernels import QuantizedEmbedding
from ctrflow.registry.client import connect
from ctrflow.registry.versions import open_model
from ctrflow.serving.live.embedded import EmbeddedStore
from ctrflow.serving.live.follower import Follower
from ctrflow.training.checkpoints.handover import Parent
from tests.bundle.test_gpu import on_device
from tests.registry.versions import create_registry
from tests.stored.examples import (
    BAGS,
    CONFIG,
    PROJECT,
    ROWS,
    ROWS_AFTER_EVENTS,
    STORED,
    TABLES,
    expected,
    new_tables,
    step,
    with_a_new_day,
    with_a_vector,
)
from tests.stored.make import MAKERS, interrupted
from tests.synthetic import run_stages

AFTER_TRAINING = 1e-3  # processors round differently, and steps magnify it
WITHOUT_MASKS = ("handover-1", "checkpoint-2")


def examples(kind):
    return pytest.mark.parametrize("example", sorted(path.stem for path in STORED.glob(f"{kind}-*.json")))


def train_as_then(example, monkeypatch):
    """An example's scores after more training hold only for the training rows that its release made."""
    if example in WITHOUT_MASKS:
        monkeypatch.setattr("ctrflow.features.shards.masking.FEW_SHARE", 0)
        monkeypatch.setattr("ctrflow.features.shards.masking.MAX_UNKNOWN_SHARE", 0)
        monkeypatch.setattr("ctrflow.features.shards.novelty.Clock.of", lambda split: None)


def assert_scores(model, scores, tolerance=1e-6, **options):
    np.testing.assert_allclose(ctrflow.load(model, **options).predict(ROWS), scores, rtol=0, atol=tolerance)


def make_newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))


def refused():
    return pytest.raises(ctrflow.InputError, match=r"format 99.*Upgrade ctrflow")


def test_todays_formats_have_examples():
    assert [name for name in MAKERS if not (STORED / name).is_dir()] == []


def assert_outputs(bundle, example, tolerance):
    """An example of one task has its scores, and one of several has each output's."""
    stored, found = (
        expected(example),
        bundle.signature.by_name(bundle.score_rows(list(map(with_a_vector, ROWS)))),
    )
    stored = stored if isinstance(stored, dict) else {"score": stored}
    assert list(found) == list(stored)
    np.testing.assert_allclose(list(found.values()), list(stored.values()), rtol=0, atol=tolerance)


@examples("bundle")
@pytest.mark.parametrize("cache", ["on", "off"])
def test_a_bundle_gives_the_same_scores(example, cache):
    assert_outputs(Bundle(STORED / example, cache=cache), example, 1e-6)
    onnx.checker.check_model(STORED / example / "model.onnx")


@examples("bundle")
def test_todays_architectures_give_them_too(example):
    assert_outputs(on_device(STORED / example), example, 1e-5)


def test_an_option_of_a_later_release_is_not_only_called_damage(tmp_path):
    path = shutil.copytree(STORED / "bundle-3", tmp_path / "bundle") / "manifest.json"
    path.write_text(path.read_text().replace('"dropout"', '"activation": "gelu", "dropout"'))
    with pytest.raises(ctrflow.InputError, match=r"activation.*upgrade ctrflow"):
        on_device(path.parent)
    assert_scores(path.parent, expected("bundle-3"))  # a CPU runs the stored graph, and needs no option


@pytest.mark.parametrize("file", ["manifest.json", "features/features.json"])
def test_a_newer_bundle_is_refused(tmp_path, file):
    bundle = shutil.copytree(STORED / "bundle-3", tmp_path / "bundle")
    manifest = Manifest.read(bundle)
    make_newer(bundle / file)
    if file in manifest.sha256:
        manifest.model_copy(update={"sha256": manifest.sha256 | {file: checksums(bundle)[file]}}).write(
            bundle
        )
    with refused():
        ctrflow.load(bundle)


@examples("handover")
def test_a_retrain_goes_on_from_a_handover(example, tmp_path, monkeypatch):
    train_as_then(example, monkeypatch)
    folder = shutil.copytree(STORED / example, tmp_path / "version")
    (parent := Parent(1, folder / "bundle", folder / "handover")).verify()
    assert parent.changes(CONFIG) == []
    retrained = run_stages(CONFIG, with_a_new_day(tmp_path / "project"), parent)
    assert_scores(retrained.bundle, expected(example), AFTER_TRAINING)
    make_newer(folder / "handover/handover.json")
    with refused():
        Parent(1, folder / "bundle", folder / "handover").verify()


@examples("checkpoint")
def test_an_interrupted_run_goes_on_from_its_checkpoint(example, home, tmp_path, caplog, monkeypatch):
    train_as_then(example, monkeypatch)
    interrupted(tmp_path / "today")  # for the name of today's stage, which a corrected stage changes
    shutil.rmtree(home / "stages")
    (stored,), (today,) = (STORED / example).iterdir(), (tmp_path / "today").iterdir()
    make_newer(shutil.copytree(stored, home / "stages" / today.name) / "index.json")
    with refused():
        run_stages(CONFIG, PROJECT)
    shutil.copytree(stored, home / "stages" / today.name, dirs_exist_ok=True)
    with caplog.at_level(logging.INFO, "ctrflow"):
        assert_scores(run_stages(CONFIG, PROJECT).bundle, expected(example), AFTER_TRAINING)
    assert "resumed at step" in caplog.text


@pytest.mark.parametrize("change", [None, "seed", "rows"])
def test_the_checkpoint_in_a_released_home_is_found_if_it_is_of_this_training(
    home, tmp_path, caplog, monkeypatch, change
):
    train_as_then("checkpoint-2", monkeypatch)
    for example in ("checkpoint-2", "checkpoint-2-features"):
        shutil.copytree(STORED / example, home / "stages", dirs_exist_ok=True)
    train = CONFIG.train.model_copy(update={"seed": int(change == "seed")})
    project = with_a_new_day(tmp_path / "project") if change == "rows" else PROJECT
    with caplog.at_level(logging.INFO, "ctrflow"):
        bundle = run_stages(CONFIG.model_copy(update={"train": train}), project).bundle
    assert ("resumed at step" in caplog.text) == (change is None)
    if change is None:
        assert_scores(bundle, expected("checkpoint-2"), AFTER_TRAINING)


def enter(example, home):
    """With MLflow's own calls, so that nothing of today's ctrflow shapes the entry."""
    create_registry()
    entry = expected(example)
    with connect() as client:
        client.create_registered_model("ads", entry["tags"])
        experiment = client.create_experiment("ads", (home / "artifacts").as_uri())
        for version in entry["versions"]:
            run = client.create_run(experiment).info
            client.log_artifacts(run.run_id, STORED / example, "model")
            for folder, place in zip(version["folders"], ["model/data/bundle", "handover"], strict=False):
                client.log_artifacts(run.run_id, STORED / folder, place)
            client.create_model_version("ads", f"{run.artifact_uri}/model", run.run_id, version["tags"])
        for alias, number in entry["aliases"].items():
            client.set_registered_model_alias("ads", alias, str(number))


@examples("registry")
def test_a_registered_model_keeps_its_scores_and_its_history(example, home):
    import mlflow.pyfunc

    enter(example, home)
    assert_scores("ads", expected("bundle-3-dlrm"))
    with open_model("ads") as model, connect() as client:
        described = [(v.auc, v.logloss, v.decay, v.withdrawn) for v in model.versions()]
        assert described == [(0.7, 0.5, 0.001, withdrawn) for withdrawn in (False, False, True)]
        assert model.alias("challenger") == 3
        Parent(3, model.bundle(3), model.handover(3)).verify()
        assert model.moves() == []  # that release kept no history, and none is made up
        known = [(v.state, v.live_since, v.gate_reason) for v in model.versions()]
        assert known == [(state, None, None) for state in ("replaced", "live", "challenger")]
        assert model.read().description.startswith("**Version 2 is live**.\n\nVersion 3 is the challenger.\n")
        assert "ctrflow.state_since" not in client.get_model_version("ads", "1").tags
        assert model.rollback() == 1
        assert [(move.kind, move.version, move.replaced) for move in model.moves()] == [("rolled back", 1, 2)]
        loaded = mlflow.pyfunc.load_model(str(model.bundle(1).parents[1]), suppress_warnings=True)
        np.testing.assert_allclose(loaded.predict(ROWS), expected("bundle-3-dcn"), rtol=0, atol=1e-6)
        client.set_registered_model_tag("ads", "ctrflow.format", "99")
    with refused():
        ctrflow.load("ads")


@examples("request-log")
def test_the_monitor_reads_a_request_log(example, tmp_path):
    logged = expected(example)
    bundle, folder = (
        Bundle(STORED / logged["bundle"]),
        shutil.copytree(STORED / example, tmp_path / "log"),
    )

    def read():
        return window.from_request_log(
            bundle, [logged["version"]], window.files_so_far("log", tmp_path), 100
        ).rows

    np.testing.assert_allclose(bundle.score_table(read())[:, 0], logged["scores"], rtol=0, atol=1e-6)
    (path,) = folder.rglob("*.parquet")
    pq.write_table(pq.read_table(path).replace_schema_metadata({"ctrflow.request_log": "99"}), path)
    with refused():
        read()


@examples("tables")
def test_saved_tables_take_the_same_steps(example):
    (tables := new_tables()).load_state_dict(state := load_file(STORED / example / "trained.safetensors"))
    np.testing.assert_allclose([step(tables), step(tables)], expected(example)["steps"], atol=1e-6)
    (quantized := QuantizedEmbedding(TABLES)).load_state_dict(
        load_file(STORED / example / "int8.safetensors")
    )
    np.testing.assert_allclose(quantized(*BAGS), expected(example)["int8"], atol=1e-6)
    state["_format"][0] = 99
    with pytest.raises((RuntimeError, ValueError), match=r"format 99.*Upgrade ctrflow"):
        tables.load_state_dict(state)


@examples("store")
def test_a_store_gives_its_events(example, tmp_path):
    path, stored = shutil.copytree(STORED / example, tmp_path / "live") / "ads.sqlite", expected(example)
    bundle = Bundle(STORED / stored["bundle"])
    assert np.abs(bundle.score_rows(ROWS_AFTER_EVENTS)[:, 0] - stored["scores"]).max() > 1e-4
    Follower(bundle, EmbeddedStore(path), keeps_store=False).close()
    np.testing.assert_allclose(bundle.score_rows(ROWS_AFTER_EVENTS)[:, 0], stored["scores"], atol=1e-6)
    with closing(sqlite3.connect(path)) as database:
        database.execute("pragma user_version = 99")
    with refused():
        EmbeddedStore(path).marks()
