"""The cache of compiled code follows its source, and lives where only this account can write."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from numba.core.dispatcher import Dispatcher

from ctrflow import cache_folders, jit

SOURCES = {
    "outer": """
from ctrflow.jit import jit
from sample import constants
from sample.inner import inlined, called, lowered

@jit
def total(x):
    return inlined(x) + called(x) + lowered(x) + constants.BY_MODULE
""",
    "inner": """
from numba import types
from numba.extending import intrinsic
from ctrflow.jit import jit
from sample.constants import STEP, TABLE

@jit(inline="always")
def inlined(x):
    return x + 1

@jit(boundscheck=False)
def called(x, more=10):
    return STEP + TABLE[1000] + more

def emit(builder, x):
    return builder.add(x, x.type(100))

@intrinsic
def lowered(context, x):
    return types.int64(types.int64), lambda context, builder, signature, values: emit(builder, values[0])

def plain():
    return "one"
""",
    "constants": """
import numpy as np
STEP, BY_MODULE, UNUSED = 1000, 10000, 7
TABLE = np.zeros(2000, np.int64)
TABLE[1000] = 100000
""",
}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The home and the temporary folder are both under `tmp_path`."""
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp").chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    cache_folders.cache_folder.cache_clear()
    yield tmp_path
    cache_folders.cache_folder.cache_clear()
    cache_folders._folder_of_this_process.cache_clear()


@pytest.fixture
def run(folders, monkeypatch):
    """Imports the sample afresh, after an edit. Returns its result, and whether the cache had it."""
    monkeypatch.syspath_prepend(folders)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (folders / "sample").mkdir()

    def run(old="", new=""):
        for name, text in SOURCES.items():
            (folders / "sample" / f"{name}.py").write_text(text.replace(old, new))
        importlib.invalidate_caches()
        total = importlib.import_module("sample.outer").total
        try:
            return total(0), bool(total.stats.cache_hits)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
                del sys.modules[name]

    return run


def test_an_edit_in_another_file_recompiles_if_it_is_compiled_in(run):
    assert [run(), run()] == [(111111, False), (111111, True)]
    for old, new, result in [
        ("x + 1", "x + 2", 111112),
        ("more=10", "more=20", 111121),
        ("type(100)", "type(200)", 111211),
        ("= 1000,", "= 2000,", 112111),
        ("10000, 7", "20000, 7", 121111),
        ("= 100000", "= 200000", 211111),
        ("boundscheck=False", "boundscheck=True", 111111),
    ]:
        assert run(old, new) == (result, False), new
    for old, new in [('"one"', '"two"'), (", 7", ", 8"), ("@jit", "# moved down\n@jit")]:
        assert run(old, new) == (111111, True), new


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_replaced(run, suffix):
    run()
    for path in cache_folders.cache_folder().glob(f"*.{suffix}"):
        path.write_bytes(path.read_bytes()[:40])
    assert [run(), run()] == [(111111, False), (111111, True)]


def test_a_cache_that_can_no_longer_be_written_is_done_without(run):
    cache_folders.cache_folder().rmdir()
    assert run() == (111111, False)


def test_every_compiled_function_has_a_description_that_holds_in_another_process():
    found = 0
    package = Path(jit.__file__).parent
    for file in package.rglob("*.py"):
        if "@jit" not in file.read_text():
            continue
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        for value in vars(importlib.import_module(name)).values():
            if isinstance(value, Dispatcher):
                found += 1
                assert " at 0x" not in repr(list(jit._describe(value, "ctrflow", set()))), value
    assert found > 30


def test_the_cache_is_in_the_home_or_where_numbas_variable_says(folders, monkeypatch):
    assert cache_folders.cache_folder() == folders / "user/.cache/ctrflow"
    cache_folders.cache_folder.cache_clear()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(folders / "chosen"))
    assert cache_folders.cache_folder() == folders / "chosen/ctrflow"


@pytest.mark.parametrize("opened", ["user", "user/.cache", "user/.cache/ctrflow"])
@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_can_write_or_replace_is_passed_over(folders, opened, mode):
    (folders / "user/.cache/ctrflow").mkdir(parents=True)
    (folders / opened).chmod(mode)
    assert cache_folders.cache_folder() == folders / f"tmp/ctrflow-cache-{os.geteuid()}"


@pytest.mark.parametrize("kind", ["open", "link", "another's"])
def test_a_folder_that_waits_under_our_name_in_tmp_is_passed_over(folders, kind):
    (folders / "user").touch()
    waiting = folders / f"tmp/ctrflow-cache-{os.geteuid()}"
    if kind == "link":
        waiting.symlink_to(folders)
    else:
        waiting.mkdir()
        waiting.chmod(0o1777 if kind == "open" else 0o700)
    if kind == "another's":
        if os.geteuid():
            pytest.skip("only root can give a folder to another account")
        os.chown(waiting, 12345, 12345)
    chosen = cache_folders.cache_folder()
    assert chosen != waiting and chosen.parent == waiting.parent and chosen.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("has_home", [True, False])
def test_triton_and_matplotlib_have_a_cache_with_or_without_a_home(folders, has_home):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    (folders / "user").mkdir() if has_home else (
        folders / "user"
    ).touch()  # not even root can write in a file
    code = """
import ctrflow, matplotlib, triton.runtime.cache
print(matplotlib.get_cachedir(), triton.runtime.cache.get_cache_manager("ab").put("code", "kernel"))
"""
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_CACHE_DIR", "MPLCONFIGDIR")}
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=environment | {"TMPDIR": str(folders / "tmp")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    expected = folders / ("user" if has_home else f"tmp/ctrflow-cache-{os.geteuid()}")
    assert [path.startswith(str(expected)) for path in done.stdout.split()] == [True, True]
