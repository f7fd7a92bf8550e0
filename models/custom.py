"""A user's own module, as an architecture. docs/models.md#your-own-model has the contract."""

import copy
import inspect
import pkgutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ctrflow.config.model import ModelConfig
from ctrflow.errors import InputError
from ctrflow.models.base import Architecture, Fields

TRIAL_ROWS = 5


class CustomModel(Architecture):
    """Builds `Class(dense, sparse, dim, **options)`, and gives it a vector for each sparse feature."""

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        self.path = config.type
        self.module = _construct(fields, config)
        self._try_forward()
        if not any(weight.requires_grad for weight in self.parameters()):
            raise InputError(f"{self.path} has no parameter to train. Give it one, if only a bias.")

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        # Contiguous, and float32 also under autocast: what a module written beside nn.Embedding expects.
        vectors = pooled.to(dense.dtype).reshape(pooled.shape[0], self.fields.sparse, self.dim)
        return self.module(dense.contiguous(), vectors).reshape(-1)

    @torch.no_grad()
    def _try_forward(self) -> None:
        """This also gives lazy layers their weights."""
        dense = torch.zeros(TRIAL_ROWS, self.fields.dense)
        vectors = torch.zeros(TRIAL_ROWS, self.fields.sparse, self.dim)
        with blamed_on(self.path, f"forward(dense {list(dense.shape)}, vectors {list(vectors.shape)})"):
            logits = self.module.eval()(dense, vectors)
        self.train()
        if not isinstance(logits, Tensor):
            found = f"a {type(logits).__name__}"
        elif logits.shape not in ((TRIAL_ROWS,), (TRIAL_ROWS, 1)) or not logits.is_floating_point():
            found = f"{list(logits.shape)} of {logits.dtype}"
        else:
            return
        raise InputError(
            f"{self.path}: forward must return one float logit for each row, as [batch] or [batch, 1]. "
            f"For {TRIAL_ROWS} rows it returned {found}."
        )


@contextmanager
def blamed_on(path: str, doing: str) -> Iterator[None]:
    """Turn a failure of the user's code into a message with the line at fault."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        package = path.partition(":")[0].partition(".")[0]
        lines = [
            f", at {Path(frame.f_code.co_filename).name} line {line}"
            for frame, line in traceback.walk_tb(cause.__traceback__)
            if str(frame.f_globals.get("__name__")).partition(".")[0] == package
        ]
        reason = str(cause).strip().partition("\n")[0]
        raise InputError(
            f"{path}: {doing} failed{lines[-1] if lines else ''}: {type(cause).__name__}: {reason}"
        ) from error


def _construct(fields: Fields, config: ModelConfig) -> nn.Module:
    kind = pkgutil.resolve_name(config.type)
    if isinstance(kind, nn.Module) or not callable(kind):
        raise InputError(f"{config.type} is a {type(kind).__name__} object. Name an nn.Module class.")
    counts, signature = (fields.dense, fields.sparse, config.embedding_dim), inspect.signature(kind)
    options: dict[str, Any] = copy.deepcopy(config.options)
    if "names" in signature.parameters:
        options.setdefault("names", fields.names)
    arguments = ", ".join(["dense", "sparse", "dim", *(f"{key}=..." for key in options)])
    call = f"{config.type.partition(':')[2]}({arguments})"
    try:
        signature.bind(*counts, **options)
    except TypeError as error:
        raise InputError(
            f"{config.type} is built as {call}, with model.options as keywords, but it takes {signature}: "
            f"{error}."
        ) from None
    with blamed_on(config.type, call):
        module = kind(*counts, **options)
    if not isinstance(module, nn.Module):
        raise InputError(f"{config.type} must be an nn.Module, but it gave a {type(module).__name__}.")
    return module
