"""The models that a worker has loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.bundle.scoring import Bundle
from ctrflow.errors import quote
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.encoder.requests import Request
from ctrflow.features.encoder.unpacking import Unpacked
from ctrflow.serving.observability.model_metrics import ModelMetrics
from ctrflow.serving.protocol.limits import Refusal, check_rows, check_values
from ctrflow.serving.runtime.commands import ModelVersion
from ctrflow.serving.settings import ServerSettings

WARM_ROWS = (1, 2, 512)


class Encoded(NamedTuple):
    request: Request
    values: Unpacked
    inputs: Inputs


class ServedModel:
    def __init__(self, release: ModelVersion, settings: ServerSettings, counters: Path, slot: int) -> None:
        """Loads and warms it, so that its first request compiles nothing."""
        self.release, self.name, self.version = release, release.name, release.version
        self.bundle = Bundle(
            release.folder,
            settings.device,
            cache=settings.cache,
            gpu_percent=settings.gpu_percent,
            threads=settings.threads,
            is_verified=True,
        )
        self.metrics = ModelMetrics(
            self.bundle._features, counters, release.version, bundle_digest(release.folder), slot
        )
        self.metrics.set_caches(self.bundle._backend.cached_bags)
        self.columns = list(dict.fromkeys(column.name for column in self.bundle._columns))  # that it needs
        self._width = len(self.bundle._features.columns)
        for rows in WARM_ROWS:
            encoded = self.encode({name: [None] * rows for name in self.columns})
            self.score([encoded], is_counted=False)

    def encode(self, rows: Any) -> Encoded:
        request = self.bundle._requests.select(rows)
        check_rows(request.rows, "The request")
        check_values(request.rows * self._width, "With its shared columns repeated, the request")
        values = self.bundle._requests.read(request)
        return Encoded(request, values, self.bundle._encoder.encode_request(values))

    def score(self, requests: Sequence[Encoded], is_counted: bool = True) -> np.ndarray:
        """The scores of all their rows, in one run of the model."""
        batch = RequestBatch.of([request.inputs for request in requests])
        saved = np.zeros(len(batch.bags))
        scores = self.bundle._score_batch(batch, saved)
        self.metrics.observe([request.values for request in requests], batch, scores, saved, is_counted)
        return scores


class LoadedModels(NamedTuple):
    """It is replaced whole, so whoever reads it once sees one champion throughout."""

    champion: ServedModel
    challenger: ServedModel | None = None

    @property
    def models(self) -> list[ServedModel]:
        return [model for model in self if model]

    def find(self, name: str | None, version: str | None) -> ServedModel:
        if name is not None and name != self.champion.name:
            raise Refusal(404, f"There is no model {quote(name)} here. This is {quote(self.champion.name)}.")
        for model in self:
            if model and version in (None, model.version):
                return model
        loaded = " and ".join(model.version for model in self.models)
        raise Refusal(404, f"Version {quote(version)} is not being served. Ask for {loaded}, or name none.")

    def has(self, name: str, version: str | None) -> bool:
        return any(name == model.name and version in (None, model.version) for model in self.models)
