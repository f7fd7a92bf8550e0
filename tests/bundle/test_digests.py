import os
import shutil
import time

import pytest

import ctrflow
from ctrflow.bundle.format import digests
from ctrflow.bundle.format.manifest import verify


@pytest.fixture
def bundle(built, tmp_path, monkeypatch):
    """A bundle whose files all count as large, and are old enough to be remembered."""
    monkeypatch.setattr(digests, "MIN_BYTES", 0)
    folder = shutil.copytree(built.bundle, tmp_path / "bundle")
    time.sleep(0.1)
    return folder


@pytest.fixture
def reads(monkeypatch):
    found, read = [], digests.file_digest
    monkeypatch.setattr(digests, "file_digest", lambda path: found.append(path) or read(path))
    return found


def test_an_unchanged_file_is_read_once_until_its_digest_expires(bundle, reads, monkeypatch):
    count = len(verify(bundle).sha256)
    verify(bundle)
    assert len(reads) == count
    monkeypatch.setattr(digests, "REMEMBERED_SECONDS", 0)
    verify(bundle)
    assert len(reads) == 2 * count


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_change_is_noticed_though_the_size_and_the_modification_time_stay(bundle, is_replaced):
    verify(bundle)
    table = bundle / "table-0.npy"
    before, content = table.stat(), table.read_bytes()
    if is_replaced:
        table.unlink()
    table.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ctrflow.InputError, match=r"table-0\.npy fails its checksum"):
        verify(bundle)


def test_a_file_that_was_just_written_is_not_remembered(bundle, reads, monkeypatch):
    table = bundle / "table-0.npy"
    monkeypatch.setattr(digests.time, "time", lambda: table.stat().st_ctime + 0.001)
    assert digests.file_digests([table]) == digests.file_digests([table])
    assert reads == [table, table]
