"""The code that runs inside Triton Inference Server, which provides `triton_python_backend_utils`."""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.scoring import Bundle
from ctrflow.errors import CtrflowError, InputError
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.serving.protocol.limits import message_of
from ctrflow.serving.protocol.tensors import decode_texts
from ctrflow.threads import cores


class TritonPythonModel:
    """Scores the exported bundle. Triton's Python back end fixes the names of this class and its methods."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the bundle with this instance's share of the cores, and warm it up."""
        instances = sum(group["count"] for group in json.loads(arguments["model_config"])["instance_group"])
        folder = Path(arguments["model_repository"], arguments["model_version"], "bundle")
        self._bundle = Bundle(folder, threads=max(cores() // instances, 1))
        self._bundle.score_rows({column.name: [None] for column in self._bundle.signature.inputs})

    def execute(self, requests: list[Any]) -> list[Any]:
        """Score a dynamic batch in one run, and return a response for each request. A bad one fails alone."""
        responses, good = {}, {}
        for number, request in enumerate(requests):
            try:
                good[number] = self._bundle.encode_rows({t.name(): _cells(t) for t in request.inputs()})
            except InputError as error:
                responses[number] = _failure(error, backend.TritonError.INVALID_ARG)
        responses.update(zip(good, self._score(list(good.values())) if good else (), strict=True))
        return [responses[number] for number in range(len(requests))]

    def _score(self, pieces: list[Inputs]) -> list[Any]:
        try:
            scores, start = self._bundle.score_batch(RequestBatch.of(pieces)), 0
        except CtrflowError as error:
            if len(pieces) == 1:
                return [_failure(error, backend.TritonError.INTERNAL)]
            return [self._score([piece])[0] for piece in pieces]
        parts = [scores[start : (start := start + len(piece))] for piece in pieces]
        named = (self._bundle.signature.by_name(part).items() for part in parts)
        return [
            backend.InferenceResponse([backend.Tensor(name, own[:, None]) for name, own in outputs])
            for outputs in named
        ]


def _cells(tensor: Any) -> list[Any]:
    if (values := tensor.as_numpy()).ndim == 2 and values.shape[1] > 1:
        return list(values)  # a vector for each row
    values = values.ravel()
    return decode_texts(tensor.name(), values.tolist()) if values.dtype == object else list(values.tolist())


def _failure(error: Exception, code: object) -> Any:
    return backend.InferenceResponse(error=backend.TritonError(message_of(error), code))
