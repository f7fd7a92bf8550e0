"""The retrain flow without Prefect, MLflow, plots or torch's slow ONNX exporter, so that thousands can run.

Everything that decides what is trained on and what is promoted is the product's own code.
"""

import io
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import pyarrow as pa
import torch

import ctrflow
from ctrflow.data.profiling import plots as profile_plots  # noqa: F401 (it must be loaded, to be replaced)
from ctrflow.evaluation.gate.verdict import Check
from ctrflow.models.onnx_export import OPSET, NamedScorer
from ctrflow.tasks import task
from ctrflow.tasks.pipelines import Pipeline

task.stage = lambda function: function  # before the tasks are imported


@dataclass
class Version:
    bundle: Path
    handover: Path
    auc: float
    logloss: float
    decay: float = 0.0
    other_decays: dict[str, float] = field(default_factory=dict)
    reason: str | None = None


class Registry:
    """What the tasks use of a registered model, in memory. Nobody rolls back or approves."""

    name = "shop"

    def __init__(self) -> None:
        self._versions: list[Version] = []
        self._champions: list[int] = []
        self._notes: dict[str, str | None] = {}
        self.notices: list[str] = []

    def register(
        self, name: str, bundle: Path, run: Any, auc: float, logloss: float, handover: Path, parent: Any
    ) -> int:
        if bundle not in [version.bundle for version in self._versions]:
            self._versions.append(Version(bundle, handover, auc, logloss))
        return 1 + [version.bundle for version in self._versions].index(bundle)

    def settle(
        self,
        number: int,
        champion: int | None,
        alias: str | None,
        reason: str,
        decay: float,
        other_decays: dict[str, float],
        is_inconclusive: bool,
    ) -> bool:
        self.version(number).reason = reason
        if alias == "champion":
            self.version(number).decay, self.version(number).other_decays = decay, other_decays
            self._champions.append(number)
        return True

    def alias(self, alias: str = "champion") -> int | None:
        return self._champions[-1] if self._champions and alias == "champion" else None

    def earlier_champions(self) -> list[int]:
        return self._champions[:-1]

    def version(self, number: int) -> Version:
        return self._versions[number - 1]

    def bundle(self, number: int) -> Path:
        return self.version(number).bundle

    def handover(self, number: int) -> Path:
        return self.version(number).handover

    def why_barred(self, number: int) -> None:
        return None

    def read_note(self, key: str) -> str | None:
        return self._notes.get(key)

    def write_note(self, key: str, value: str | None) -> None:
        self._notes[key] = value

    def predict(self, number: int, rows: pa.Table) -> np.ndarray:
        return _load(self.bundle(number)).predict(rows)


_load = lru_cache(2)(ctrflow.load)


def _trace_dense_part(model: NamedScorer) -> onnx.ModelProto:
    """The same graph by torch's older, much quicker exporter. Export checks its scores as usual."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            ([example for example, _ in model.inputs.values()],),
            file,
            input_names=list(model.inputs),
            output_names=list(model.outputs),
            dynamic_axes={name: {0: "batch"} for name in (*model.inputs, *model.outputs)},
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


@contextmanager
def retrain_flow(registry: Registry) -> Iterator[Callable[[str], Any]]:
    from ctrflow.flows.pipeline import retrain

    def nothing(*arguments: Any, **options: Any) -> None:
        return None

    skipped = Check(name="parity", status="skipped", reason="it takes too long")  # and latency with it
    stand_ins = {
        "run_flow": lambda config, work: work(Pipeline.open(config)),
        "open_model": lambda name: nullcontext(registry),
        "register_bundle": registry.register,
        "announce": lambda notice, *details: registry.notices.append(notice) or True,
        "provenance": lambda pipeline: {},
        "export_dense_part": _trace_dense_part,
        "in_threads": lambda function, items, most=None: map(function, items),
        **dict.fromkeys(["log_run", "add_to_run", "amend_run", "describe_run", "leave_artifact"], nothing),
        **dict.fromkeys(["draw_profile", "draw_plots", "flush", "start_flushing"], nothing),
    }
    with ExitStack() as patches:
        for module in [module for name, module in sys.modules.items() if name.startswith("ctrflow.")]:
            for name in stand_ins.keys() & vars(module).keys():
                patches.enter_context(patch.object(module, name, stand_ins[name]))
        patches.enter_context(patch("ctrflow.evaluation.gate.judge.check_parity", return_value=skipped))
        yield retrain.fn
