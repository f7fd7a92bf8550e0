"""What commands and the Python API ask of Prefect: running a flow in this process, deploying, and events."""

import logging
import pkgutil
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrflow.config.loading import load_configs
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.sources.urls import without_secrets
from ctrflow.data.values.columns import run_columns
from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, TransientError
from ctrflow.features.engines import require_engine
from ctrflow.flows.catalogue import FLOWS, tag
from ctrflow.flows.embedded import configured_api, known_api, prefect_api
from ctrflow.registry.address import check_addresses
from ctrflow.tasks.pipelines import Pipeline, opened

if TYPE_CHECKING:
    from ctrflow.tasks.aliases import AliasMove

log = logging.getLogger(__name__)

ROOM_BYTES = 16 << 20  # the free disk space that Prefect needs to record a run


def launch(flow: str, path: str | PathLike[str], **parameters: Any) -> Any:
    """Run one of `FLOWS` on the config at `path`, and return the flow's result.

    Bad input is looked for first, since Prefect, MLflow and torch take many seconds to start.
    """
    pipeline = Pipeline.open(path)
    check_addresses()
    if flow in ("train", "retrain", "tune"):
        _check_inputs(pipeline, flow)
    elif flow == "score":
        pipeline.score_paths(parameters.get("data"), parameters.get("output"))
    elif flow == "clean" and not parameters["dry_run"]:
        _make_room(pipeline)
    log.info("%-9s %s", "starting", flow)
    with _explaining_prefect_errors(), prefect_api() as wait_until_ready:
        from prefect import tags

        function = pkgutil.resolve_name(FLOWS[flow].path)  # imported while the server starts
        wait_until_ready()
        token = opened.set(pipeline)
        try:
            with tags(tag(pipeline.name)):
                return function(str(pipeline.path), **parameters)
        finally:
            opened.reset(token)


def deploy_configs(paths: Sequence[Path], pool: str) -> None:
    """Deploy these configs to the work pool `pool` of the user's Prefect server, or that of `ctrflow up`."""
    pipelines = [Pipeline(config, path) for path, config in load_configs(paths).items()]
    if not known_api():
        raise InputError(
            "No Prefect server is named. Set PREFECT_API_URL, or use `ctrflow up`, which deploys too."
        )
    with _explaining_prefect_errors(), prefect_api():
        from ctrflow.flows.deploying import deploy

        deploy(pipelines, pool)


def announce_move(name: str, move: "AliasMove") -> None:
    """Tell Prefect of a promotion or rollback that ran without it, if a Prefect server is known."""
    if known_api():
        with prefect_api():
            from ctrflow.tasks.champion_card import update_champion_card
            from ctrflow.tasks.reporting import announce

            if not move.notice or announce(move.notice, name, move.version, move.reason):
                update_champion_card(name)


@contextmanager
def _explaining_prefect_errors() -> Iterator[None]:
    """Turn httpx's errors into a `CtrflowError` about Prefect, since only Prefect's client uses httpx."""
    try:
        yield
    except Exception as error:
        import httpx

        if not any(isinstance(fault, httpx.HTTPError) for fault in (error, error.__cause__)):
            raise
        advice = (
            " Prefect's settings name it. To use ctrflow's own server, set PREFECT_API_URL to nothing."
            if configured_api()
            else ""
        )
        cause = without_secrets(str(error)).rstrip(".")
        raise CtrflowError(f"Prefect's server failed: {cause}.{advice}") from None


def _make_room(pipeline: Pipeline) -> None:
    """Delete old files ahead of the flow if the disk is full, since Prefect could not record the run."""
    if home().exists() and shutil.disk_usage(home()).free < ROOM_BYTES:
        from ctrflow.tasks.cleaning import delete_files

        log.info(
            "%-9s %.1f MB first, since the disk is full", "deleted", delete_files(pipeline, False)[0] / 1e6
        )


def _check_inputs(pipeline: Pipeline, flow: str) -> None:
    """Raise if the engine, the search space, the data's first rows or the device would fail the flow."""
    require_engine(pipeline.written.features)
    config = pipeline.config
    if flow == "tune":
        pipeline.search_space()
    # A retrain reads only what is new and complete. An outage is for the flow to retry.
    if flow != "retrain":
        with suppress(TransientError), (source := Source.open(config.data, pipeline.base)).unchanged():
            preview(source, run_columns(config))
    if config.train.device == "cuda":
        from ctrflow.training.planner.hardware import pick_device

        pick_device(config.train)
