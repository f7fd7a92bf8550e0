import resource
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ctrflow.training.checkpoints import checkpoint
from ctrflow.training.checkpoints.checkpoint import Progress, load_checkpoint, save_checkpoint
from ctrflow.training.distributed.process_group import ALONE
from ctrflow.training.tables.slices import RowRange

CPU = torch.device("cpu")


def slices(**tensors):
    return {name: RowRange.common(values, ALONE) for name, values in tensors.items()}


def state(start):
    """With what a user's module may hold: a transposed buffer, two views of one tensor, and odd types."""
    pairs = torch.arange(start, start + 8).view(4, 2)
    views = {"turned": pairs.T, "left": pairs[:, 0], "right": pairs[:, 1], "none": pairs[:0]}
    return slices(**views, table=torch.arange(5000.0) + start, one=torch.tensor(start, dtype=torch.bfloat16))


def test_any_buffer_comes_back_from_many_files(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 6000)
    save_checkpoint(tmp_path / "c", state(1), Progress(step=3), CPU)
    assert load_checkpoint(tmp_path / "c", loaded := state(7), CPU).step == 3
    assert all(torch.equal(loaded[name].values, own.values) for name, own in state(1).items())
    assert len(list(tmp_path.rglob("*.safetensors"))) > 4


@given(st.integers(1, 60), st.integers(1, 7), st.integers(1, 7), st.integers(1, 9))
def test_rows_pass_between_any_numbers_of_processes(rows, before, after, piece):
    whole = torch.arange(rows)
    for rank in range(after):
        own = RowRange(torch.full_like(whole[rank::after], -1), range(rank, rows, after))
        for other in range(before):
            for stored in RowRange(whole[other::before], range(other, rows, before)).pieces(piece):
                own.take_from(stored)
        assert torch.equal(own.values, whole[rank::after])


@pytest.mark.parametrize("place", [b'"step": ', torch.tensor(99.0).numpy().tobytes()])
def test_one_changed_byte_is_noticed_and_nothing_is_loaded(tmp_path, caplog, place):
    save_checkpoint(tmp_path / "c", state(1), Progress(step=3), CPU)
    (path,) = (path for path in tmp_path.rglob("*.*") if place in path.read_bytes())
    content = bytearray(path.read_bytes())
    content[content.index(place) + len(place)] ^= 1
    path.write_bytes(content)
    assert load_checkpoint(tmp_path / "c", loaded := state(7), CPU) is None
    assert loaded["one"].values == 7 and "is damaged" in caplog.text


def test_a_write_that_fails_keeps_the_checkpoint_before(tmp_path, caplog):
    save_checkpoint(tmp_path / "c", slices(table=torch.zeros(1 << 22)), Progress(step=3), CPU)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        save_checkpoint(tmp_path / "c", slices(table=torch.ones(1 << 22)), Progress(step=9), CPU)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "Training goes on" in caplog.text and len(list((tmp_path / "c").iterdir())) == 2
    assert load_checkpoint(tmp_path / "c", {}, CPU).step == 3
