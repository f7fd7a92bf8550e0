import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctrflow.config.train import TrainConfig
from ctrflow.features.operators import Count, Hashing
from ctrflow.models.dcn_v2 import DCNv2
from ctrflow.stages import run_stage
from tests.synthetic import build, click_log, hand_over


def write(text):
    return lambda folder: (folder / "file").write_text(text)


def test_a_stage_is_reused_until_its_inputs_change():
    assert (run_stage("s", [1], write("first")) / "file").read_text() == "first"
    assert (run_stage("s", [1], write("second")) / "file").read_text() == "first"
    assert (run_stage("s", [2], write("third")) / "file").read_text() == "third"


def test_a_failed_stage_leaves_nothing(home):
    def fail(folder):
        write("half")(folder)
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        run_stage("s", [], fail)
    assert list(home.rglob("file")) == []


def test_a_killed_stage_is_not_taken_for_finished(home):
    build = "lambda folder: [(folder / 'half').touch(), os.kill(os.getpid(), 9)]"
    code = f"import os, ctrflow.stages; ctrflow.stages.run_stage('s', [], {build})"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert [path.name for path in run_stage("s", [], write("whole")).iterdir()] == ["file"]
    assert list(home.rglob("half")) == []


def test_concurrent_runs_build_once():
    builds = []

    def slow(folder):
        builds.append(folder)
        time.sleep(0.2)

    with ThreadPoolExecutor(3) as pool:
        folders = set(pool.map(lambda _: run_stage("s", [], slow), range(3)))
    assert len(builds) == len(folders) == 1


def test_a_new_config_key_changes_no_stage_while_it_has_its_default():
    class Later(TrainConfig):
        label_smoothing: float = 0.0

    def stage(settings):
        return run_stage("train", [[settings]], lambda folder: None)

    assert stage(Later(epochs=3)) == stage(TrainConfig(epochs=3)) == stage(TrainConfig(epochs=3, seed=0))
    assert (
        len({stage(Later(epochs=3)), stage(Later(epochs=4)), stage(Later(epochs=3, label_smoothing=0.1))})
        == 3
    )
    assert stage(Hashing(buckets=5)) != stage(Hashing(buckets=6)) != stage(Count())


def test_a_new_model_option_neither_retrains_nor_restarts_retraining(tmp_path, monkeypatch):
    built = build(tmp_path, click_log(600), train={"epochs": 1})
    parent = hand_over(built)

    class Later(DCNv2.Options):
        activation: str = "relu"

    monkeypatch.setattr(DCNv2, "Options", Later)
    assert build(tmp_path, click_log(600), train={"epochs": 1}).bundle == built.bundle
    assert parent.changes(built.config) == []
    gelu = built.config.model.with_options(activation="gelu")
    assert parent.changes(built.config.model_copy(update={"model": gelu})) == ["model"]
