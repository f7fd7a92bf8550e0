"""A user's custom module, wrapped as an architecture. docs/models.md#your-own-model has the contract."""

import copy
import inspect
import pkgutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import Field, JsonValue
from torch import Tensor, nn

from ctrflow.config.model import ModelConfig, ModelOptions
from ctrflow.config.values import Text
from ctrflow.errors import InputError
from ctrflow.models.base import Architecture
from ctrflow.models.batch import FeatureBatch, Fields, SequenceField
from ctrflow.models.jagged import Jagged, ages_of, labels_of, take

TRIAL_ROWS = 5  # rows in the batch of zeros on which a new module is tried


class CustomOptions(ModelOptions):
    """These keys go with [a torch module of your own](models.md#your-own-model)."""

    embedding_dim: int = Field(default=32, gt=0, le=1024)
    """The length of each feature's embedding."""
    options: dict[Text, JsonValue] = Field(default_factory=dict)
    """Extra keyword arguments for your module's constructor, after `dense`, `sparse` and `dim`."""


class PaddedSequence(NamedTuple):
    """A sequence as a user's module gets it: padded with zeros in front, so the newest item is last."""

    embeddings: Tensor  # [batch, last, dim] float32
    mask: Tensor  # [batch, last] bool: whether a place holds an item
    ages: Tensor | None  # for a live history, [batch, last]: log2(1 + seconds) of each item's age
    labels: Tensor | None  # for a live history without `where`, [batch, last, labels]: 1 for a click, or 0

    @classmethod
    def of(cls, sequence: Jagged, field: SequenceField) -> "PaddedSequence":
        """Pad a sequence to the length `last` of its config."""
        steps = torch.arange(field.last, dtype=torch.int32, device=sequence.items.device)
        places, mask = sequence._replace(steps=steps).places()
        details = take(sequence.details, places)
        return cls(
            torch.where(mask[..., None], take(sequence.items, places).float(), 0.0),
            mask,
            None if field.details is None else ages_of(details) * mask,
            labels_of(details, field.labels) * mask[..., None] if field.labels else None,
        )


class CustomModel(Architecture):
    """Builds the user's `Class(dense, sparse, dim, **options)`, and calls it as `forward(dense, vectors)`.

    In that call, `dense` is [batch, numbers], and `vectors` is [batch, embeddings, dim]: the embeddings of
    the sparse features, and then the projections of the vector columns. If `forward` has a parameter
    `sequences`, that gets a `PaddedSequence` for each sequence, by its name.
    """

    Options = CustomOptions

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields)
        options: CustomOptions = config.read_options()
        self.path, self.dim = config.type, options.embedding_dim
        self.count = self.embed_features(self.dim)
        self.module = _construct(self.path, fields, self.count, options)
        self._takes_sequences = "sequences" in inspect.signature(self.module.forward).parameters
        if self._takes_sequences:
            self.request_sequences(self.dim)
        self._try_forward()
        if not any(weight.requires_grad for weight in self.module.parameters()):
            raise InputError(f"{self.path} has no parameter to train. Give it one, if only a bias.")

    def forward(self, batch: FeatureBatch) -> Tensor:
        # A module that was written for nn.Embedding expects contiguous float32 inputs, also under autocast.
        numbers = batch.numbers.contiguous()
        vectors = self.embeddings(batch).to(numbers.dtype).reshape(numbers.shape[0], self.count, self.dim)
        return self._call(numbers, vectors, batch.sequences).reshape(-1, self.fields.tasks)

    def _call(self, numbers: Tensor, vectors: Tensor, sequences: Sequence[Jagged]) -> Any:
        if not self._takes_sequences:
            return self.module(numbers, vectors)
        pairs = zip(sequences, self.fields.sequences, strict=True)
        padded = {self.fields.sparse[field.feature]: PaddedSequence.of(one, field) for one, field in pairs}
        return self.module(numbers, vectors, sequences=padded)

    def random_sequences(self, rows: int) -> list[Jagged]:
        """Sequences on which to try the module. Their lengths go from 0 up, and the random state stays."""
        generator, sequences = torch.Generator().manual_seed(0), []
        for field in self.fields.sequences if self._takes_sequences else ():
            lengths = torch.arange(rows, dtype=torch.int32).clamp(max=field.last)
            items = torch.randn(int(lengths.sum()) + 1, self.dim, generator=generator) / 10
            details, steps = (torch.arange(n, dtype=torch.int32) for n in (len(items), field.last))
            starts = lengths.cumsum(0, dtype=torch.int32) - lengths
            sequences.append(Jagged(items, 37 * details, starts, lengths, steps))  # of varied ages and labels
        return sequences

    @torch.no_grad()
    def _try_forward(self) -> None:
        """Check the shape of the module's result. The call also gives lazy layers their weights."""
        dense, tasks = torch.zeros(TRIAL_ROWS, len(self.fields.numbers)), self.fields.tasks
        vectors = torch.zeros(TRIAL_ROWS, self.count, self.dim)
        with blamed_on(self.path, f"forward(dense {list(dense.shape)}, vectors {list(vectors.shape)})"):
            logits = self.eval()._call(dense, vectors, self.random_sequences(TRIAL_ROWS))
        self.train()
        shapes = [(TRIAL_ROWS, tasks), *[(TRIAL_ROWS,)] * (tasks == 1)]
        if not isinstance(logits, Tensor):
            found = f"a {type(logits).__name__}"
        elif logits.shape not in shapes or not logits.is_floating_point():
            found = f"{list(logits.shape)} of {logits.dtype}"
        else:
            return
        wanted = "one float logit for each row, as [batch] or [batch, 1]"
        if tasks > 1:
            wanted = (
                f"one float logit for each row and label, as [batch, {tasks}]. A constructor with a "
                "parameter `tasks` is told the number of labels"
            )
        raise InputError(
            f"{self.path}: forward must return {wanted}. For {TRIAL_ROWS} rows it returned {found}."
        )


@contextmanager
def blamed_on(path: str, doing: str) -> Iterator[None]:
    """Turn an exception in the block into an InputError that names the last line of the user's code.

    `path` is the model's `module:Class`, and `doing` names the action for the message, as in "a training
    step".
    """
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


def _construct(path: str, fields: Fields, embeddings: int, options: CustomOptions) -> nn.Module:
    """Call the user's class, and give it `names` and `tasks` if it has such parameters."""
    kind = pkgutil.resolve_name(path)
    if isinstance(kind, nn.Module) or not callable(kind):
        raise InputError(f"{path} is a {type(kind).__name__} object. Name an nn.Module class.")
    counts = (len(fields.numbers), embeddings, options.embedding_dim)
    signature = inspect.signature(kind)
    keywords: dict[str, Any] = copy.deepcopy(options.options)
    if "names" in signature.parameters:
        keywords.setdefault("names", (*fields.sparse, *(name for name, _ in fields.vectors)))
    if "tasks" in signature.parameters and (
        fields.tasks > 1 or signature.parameters["tasks"].default is signature.empty
    ):
        keywords.setdefault("tasks", fields.tasks)
    arguments = ", ".join(["dense", "sparse", "dim", *(f"{key}=..." for key in keywords)])
    call = f"{path.partition(':')[2]}({arguments})"
    try:
        signature.bind(*counts, **keywords)
    except TypeError as error:
        raise InputError(
            f"{path} is built as {call}, with model.options as keywords, but it takes {signature}: {error}."
        ) from None
    with blamed_on(path, call):
        module = kind(*counts, **keywords)
    if not isinstance(module, nn.Module):
        raise InputError(f"{path} must be an nn.Module, but it gave a {type(module).__name__}.")
    return module
