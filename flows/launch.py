"""Running the pipeline once, from a config file."""

from __future__ import annotations

import logging
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from ctrflow.config.loading import load_config
from ctrflow.data.columns import run_columns
from ctrflow.data.source import Source, preview
from ctrflow.features.engines import pick_engine
from ctrflow.flows.embedded import prefect_api
from ctrflow.training.resolving import resolve_config

if TYPE_CHECKING:
    from ctrflow.flows.result import RunResult

log = logging.getLogger(__name__)


def run_pipeline(path: str | PathLike[str]) -> RunResult:
    # Bad input is found first, since Prefect, MLflow and torch take many seconds to start.
    config, base = load_config(Path(path)), Path(path).absolute().parent
    pick_engine(config.features)
    config = resolve_config(config, base)
    preview(Source.open(config.data, base), run_columns(config))
    if config.train.device == "cuda":
        from ctrflow.training.loop import pick_device

        pick_device(config.train)
    if config.schedule:
        log.warning("This release does not act on the schedule key; the pipeline runs once.")
    log.info("%-9s Prefect, MLflow and torch", "starting")
    with prefect_api() as wait_until_ready:
        from ctrflow.flows.pipeline import train  # imported while the server starts

        wait_until_ready()
        return train(config, base)
