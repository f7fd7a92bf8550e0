import pytest
import torch


@pytest.fixture(params=["triton", "torch"])
def place(request):
    torch.manual_seed(0)
    if request.param == "triton":
        return request.getfixturevalue("on_triton")
    return {"backend": "torch", "device": "cpu"}
