"""The models that a worker has loaded."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.bundle.ranking import CatalogueRequest
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.values.packed_list import PackedList
from ctrflow.errors import InputError, quote, suggest
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.encoder.selecting import Request
from ctrflow.features.encoder.unpacking import Unpacked
from ctrflow.serving.live.follower import Follower
from ctrflow.serving.live.posted import EventReader
from ctrflow.serving.live.store import open_store
from ctrflow.serving.live.warm_up import warm_up_counting
from ctrflow.serving.observability.model_metrics import ModelMetrics
from ctrflow.serving.protocol.limits import Refusal, check_rows, check_values
from ctrflow.serving.runtime.commands import ModelVersion
from ctrflow.serving.settings import ServerSettings

WARM_UP_ROWS = (1, 2, 512)


class EncodedRequest(NamedTuple):
    """One request after each step of one model's encoder."""

    rows: Any  # as they were sent: a list of records or a dict of columns, for the request log
    request: Request  # the raw columns that the model reads, for the request log
    values: Unpacked  # those columns once checked, for the metrics
    inputs: Inputs  # what the model takes


class ServedModel:
    """One version's bundle and metrics. It is warmed up when made, so no request or event compiles code."""

    def __init__(self, source: ModelVersion, settings: ServerSettings, counters: Path, slot: int) -> None:
        self.source, self.name, self.version = source, source.name, source.version
        self.bundle = Bundle(
            source.folder,
            settings.device,
            cache=settings.cache,
            gpu_percent=settings.gpu_percent,
            threads=settings.threads,
            is_verified=True,
        )
        self.metrics = ModelMetrics(
            self.bundle.features, counters, source.version, bundle_digest(source.folder), slot
        )
        self.metrics.set_caches(self.bundle.backend.cached_bags)
        self.required_columns = list(dict.fromkeys(column.name for column in self.bundle.signature.inputs))
        self.outputs = self.bundle.signature.output_names
        self._width = sum(column.length or 1 for column in self.bundle.features.columns)
        self.follower = None
        if self.bundle.live:
            warm_up_counting(self.bundle)
            store = open_store(self.name, self.bundle.manifest.store)
            self.follower = Follower(self.bundle, store, keeps_store=slot == 0)
            weakref.finalize(self, self.follower.close)
        vectors = [column.name for column in self.bundle.signature.optional_inputs if column.role == "vector"]
        for rows in WARM_UP_ROWS:
            nulls = PackedList(msgpack.packb([None] * rows), rows)
            encoded = self.encode(dict.fromkeys([*self.required_columns, *vectors], nulls))
            self.score([encoded], is_counted=False)

    def check_outputs(self, names: Iterable[str]) -> None:
        """Raise `InputError` if a request asks for an output that this version lacks."""
        for name in names:
            if name not in self.outputs:
                raise InputError(f"There is no output {quote(name)}. {suggest(name, self.outputs)}")

    def encode(self, rows: Any, may_defer: bool = False) -> EncodedRequest:
        """Check and encode a list of records or a dict of columns. Bad rows raise `InputError`.

        `may_defer` is as in `Follower.catch_up`.
        """
        request = self.bundle.requests.select(rows)
        check_rows(request.rows, "The request")
        check_values(request.rows * self._width, "With its shared columns repeated, the request")
        catch_up = partial(self.follower.catch_up, may_defer=may_defer) if self.follower else None
        values = self.bundle.requests.read(request, catch_up)
        return EncodedRequest(rows, request, values, self.bundle.encoder.encode_request(values))

    def best_of(self, catalogue: CatalogueRequest, k: int, may_defer: bool) -> dict[str, Any]:
        """Return an ordinary request for the catalogue's `k` best keys. The metrics count only those."""

        def score(rows: Any) -> np.ndarray:
            return self.score([self.encode(rows, may_defer)], is_counted=False)

        check_rows(min(k, len(catalogue.keys)), "The answer")
        return catalogue.best(self.bundle.signature, score, k)

    def score(self, requests: Sequence[EncodedRequest], is_counted: bool = True) -> np.ndarray:
        """Score the rows of all `requests` in one run of the model, and return [rows, tasks] float32, in
        order.

        Without `is_counted`, the rows are left out of the metrics.
        """
        batch = RequestBatch.of([request.inputs for request in requests])
        saved = np.zeros(len(batch.bags))
        scores = self.bundle.score_batch(batch, saved)
        self.metrics.observe([request.values for request in requests], batch, scores[:, 0], saved, is_counted)
        return scores


@dataclass(frozen=True)
class LoadedModels:
    """A worker's models. A swap replaces the whole object, so a reader sees one champion throughout."""

    champion: ServedModel
    challenger: ServedModel | None = None

    @property
    def models(self) -> list[ServedModel]:
        """The champion, and then the challenger if there is one."""
        return [model for model in (self.champion, self.challenger) if model]

    @cached_property
    def event_reader(self) -> EventReader | None:
        """The reader of posted events, or None if no model has live features."""
        bundles = [model.bundle for model in self.models if model.follower]
        return EventReader(bundles) if bundles else None

    def find(self, name: str | None, version: str | None) -> ServedModel:
        """Return the model that a request names, or raise a 404 `Refusal`. No version means the champion."""
        if name is not None and name != self.champion.name:
            raise Refusal(404, f"There is no model {quote(name)} here. This is {quote(self.champion.name)}.")
        for model in self.models:
            if version in (None, model.version):
                return model
        loaded = " and ".join(model.version for model in self.models)
        raise Refusal(404, f"Version {quote(version)} is not being served. Ask for {loaded}, or name none.")

    def has(self, name: str, version: str | None) -> bool:
        """Whether the model `name` is loaded, in `version` if that is given."""
        return any(name == model.name and version in (None, model.version) for model in self.models)
