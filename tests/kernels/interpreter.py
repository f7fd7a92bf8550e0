"""Speed for Triton's interpreter, which otherwise takes minutes over one sort. Results are the same."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _running(operation, inputs):
    """The combine function's result after each slice along the axis. Triton calls it for each element."""
    slices = zip(*(np.moveaxis(given.handle.data, operation.axis, 0) for given in inputs), strict=True)
    state = None
    for arrays in slices:
        new = [operation.to_tensor(np.atleast_1d(a), x.dtype) for a, x in zip(arrays, inputs, strict=True)]
        state = new if state is None else operation.combine_fn.fn(*state, *new)
        state = [state] if isinstance(state, tl.tensor) else state
        yield [part.handle.data.reshape(arrays[0].shape) for part in state]


def _scan(operation, inputs):
    parts = zip(*_running(operation, inputs), strict=True)
    return [
        operation.to_tensor(np.stack(p, operation.axis), x.dtype) for p, x in zip(parts, inputs, strict=True)
    ]


def _reduce(operation, inputs):
    *_, parts = _running(operation, inputs)
    parts = [np.expand_dims(part, operation.axis) if operation.keep_dims else part for part in parts]
    return [operation.to_tensor(part, x.dtype) for part, x in zip(parts, inputs, strict=True)]


_numpy_type, _scalar_type = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)


def _cached_type(kind):
    """Triton builds its table of types anew for each value."""
    return _numpy_type(kind) if kind.scalar.is_ptr() else _scalar_type(kind.scalar)


def hasten(patch):
    function, prepared = interpreter.InterpretedFunction, set()
    launch, call = function.run, function.__call__

    def launch_afresh(self, *arguments, **options):
        prepared.clear()
        return launch(self, *arguments, **options)

    def call_prepared(self, *arguments, **options):
        """Triton swaps in the whole interpreted language at every call. Once in a launch is enough."""
        if self.fn.__module__ in prepared:
            return self.rewrite()(*arguments, **options)
        prepared.add(self.fn.__module__)
        return call(self, *arguments, **options)

    # It would redo each integer operation in 64 bits, and throw the check away unless it is debugging.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter, "_get_np_dtype", _cached_type)
    patch.setattr(function, "run", launch_afresh)
    patch.setattr(function, "__call__", call_prepared)
    patch.setattr(interpreter.ScanOps, "generic_scan", _scan)
    patch.setattr(interpreter.ReduceOps, "generic_reduce", _reduce)
