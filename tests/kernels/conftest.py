import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_if_interpreted: slow where Triton's interpreter runs it")


def pytest_itemcollected(item):
    """The same case stays quick in the CPU's back ends, and on a GPU."""
    if item.get_closest_marker("slow_if_interpreted") and not torch.cuda.is_available():
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("place") not in ("numba", "torch"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["triton", "numba", "torch"])
def place(request):
    """The `backend` and `device` arguments of each back end in turn."""
    torch.manual_seed(0)
    if request.param == "triton":
        return request.getfixturevalue("on_triton")
    return {"backend": request.param, "device": "cpu"}
