"""ONNX's exporter, which runs beside other threads."""

import gc

import torch

from ctrflow.models.onnx_export import load_exporter


def test_no_collection_can_interrupt_the_exporters_parsing(monkeypatch):
    seen, forward = [], torch.nn.ReLU.forward
    monkeypatch.setattr(
        torch.nn.ReLU, "forward", lambda self, x: (seen.append(gc.isenabled()), forward(self, x))[1]
    )
    load_exporter()
    assert set(seen) == {False}
    assert gc.isenabled()
