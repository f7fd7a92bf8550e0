import pytest
import torch

from ctrflow.kernels import plan


@pytest.fixture
def on_triton(monkeypatch):
    """Compiled on a GPU, and interpreted elsewhere."""
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    if torch.cuda.is_available():
        return {"backend": "triton", "device": "cuda"}
    from ctrflow.kernels import triton_tiles
    from tests.kernels.interpreter import hasten

    hasten(monkeypatch)
    # With these, a batch that the interpreter can afford spans several tiles, passes and turns.
    monkeypatch.setattr(plan, "TILE", 128)
    monkeypatch.setattr(triton_tiles, "MAX_DIGIT_BITS", 6)
    monkeypatch.setattr(triton_tiles, "PROGRAMS", 8)
    monkeypatch.setattr(triton_tiles, "MAX_CHUNK", 64)
    monkeypatch.setattr(triton_tiles, "FOLD", 4)
    return {"backend": "triton", "device": "cpu"}


@pytest.fixture(params=["triton", "torch"])
def place(request):
    torch.manual_seed(0)
    if request.param == "triton":
        return request.getfixturevalue("on_triton")
    return {"backend": "torch", "device": "cpu"}
