import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctrflow.stages import run_stage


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
