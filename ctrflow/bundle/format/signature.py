"""A bundle's signature: the raw columns that it takes, and the scores that it gives.

The ONNX graph's outputs, both back ends, the server's metadata and its OpenAPI document all follow from it.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from ctrflow.data.side_tables import own_columns
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.values.columns import Column
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.state import FittedFeatures
from ctrflow.records import Record

SCORE = "score"  # the output of the main task
BLEND = "blend"  # the output of serving.blend, which is computed from the tasks' scores


class Output(Record):
    """The score of one task."""

    name: str  # SCORE in a model with one task, and otherwise score_LABEL
    label: str  # the name of the task's label column
    calibration: tuple[float, float]  # a scale and a shift: the served logit is scale * logit + shift


class Signature(Record):
    """What a caller sends and gets back."""

    inputs: tuple[Column, ...]  # the columns that every request must hold
    optional_inputs: tuple[Column, ...]  # the side tables' columns, which a request may override, and `time`
    outputs: tuple[Output, ...]  # one for each task, with the main task first
    # The moment that a row is scored for, if live features or a side table depend on it. The default is now.
    time: Column | None = None
    blend: tuple[float, ...] = ()  # each task's weight in the output BLEND, if there is that output

    @classmethod
    def of(
        cls,
        features: FittedFeatures,
        data: SplitSummary,
        calibrations: Sequence[tuple[float, float]],
        live: Definitions | None = None,
        blend: Mapping[str, float] = {},
    ) -> Self:
        """Returns the signature for these features and this data. `calibrations` has one for each task."""
        carried, labels = data.carried_tables, [task.name for task in data.tasks]
        inputs, time = own_columns([*features.variable_columns, *(live.keys if live else ())], carried), None
        if data.time and (live or any(table.time for table in carried)):
            as_feature = (c for c in inputs if c.role == "calendar" and c.name == data.time.name)
            time = next(as_feature, data.time.model_copy(update={"role": "calendar"}))
        return cls(
            inputs=tuple(column for column in inputs if column != time),
            optional_inputs=(
                *(column for table in carried for column in table.columns),
                *filter(None, [time]),
            ),
            time=time,
            blend=tuple(blend.get(label, 0) for label in labels) if blend else (),
            outputs=tuple(
                Output(
                    name=f"{SCORE}_{label}" if len(labels) > 1 else SCORE,
                    label=label,
                    calibration=calibration,
                )
                for label, calibration in zip(labels, calibrations, strict=True)
            ),
        )

    @property
    def output_tasks(self) -> dict[str, int]:
        """Each task's output, with the index of that task. With several tasks, the main one has two names."""
        return {SCORE: 0} | {output.name: task for task, output in enumerate(self.outputs)}

    @property
    def output_names(self) -> list[str]:
        """The names of all outputs, in order."""
        return [*self.output_tasks, *[BLEND] * bool(self.blend)]

    @property
    def calibrations(self) -> list[tuple[float, float]]:
        """The scale and the shift of each task's logit."""
        return [output.calibration for output in self.outputs]

    def by_name(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Splits [rows, tasks] scores into one [rows] array for each output's name."""
        named = {name: np.ascontiguousarray(scores[:, task]) for name, task in self.output_tasks.items()}
        return named | {BLEND: self.ranking_scores(scores)} if self.blend else named

    def ranking_scores(self, scores: np.ndarray) -> np.ndarray:
        """Returns the [rows] float32 by which rows are ranked: the blend, or else the main task's scores."""
        return np.asarray((scores * self.blend).sum(axis=1), np.float32) if self.blend else scores[:, 0]
