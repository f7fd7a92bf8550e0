"""torch's ONNX exporter, for a process that exports many models."""

import functools


def keep_operator_table():
    """Each export would parse the source of every ONNX operator again, which is a third of its time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = classmethod(functools.cache(ONNXRegistry.from_torchlib.__func__))
