"""One function for each command. Its docstring is the command's help.

Each function imports what it needs when it runs, so that a command does not wait for the others' imports.
"""

import json
import logging
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import ctrflow
from ctrflow.cli import summary
from ctrflow.environment import is_serving_install
from ctrflow.wording import counted

if TYPE_CHECKING:
    from ctrflow.config.data import FileFormat
    from ctrflow.config.location import Location
    from ctrflow.records import Record
    from ctrflow.tasks.aliases import AliasMove

log = logging.getLogger(__name__)

R = TypeVar("R", bound="Record")


def demo(as_json: bool) -> None:
    """Run the whole pipeline on real MovieLens ratings."""
    from ctrflow.cli.demo import CONFIG, write_demo

    log.info("%-9s MovieLens ratings (GroupLens Research, for non-commercial use)", "preparing")
    folder = write_demo()
    run(folder / CONFIG, as_json)
    if not as_json:
        print(summary.next_steps(folder))


def run(config: Path, as_json: bool) -> None:
    """Run the pipeline once: train from scratch on all the data."""
    _flow("train", config, as_json)


def fit(config: Path, as_json: bool, output: Path) -> None:
    """Train a model and save it in a folder, without Prefect, the registry or the gate."""
    from ctrflow.experiments.fitting import fit_model
    from ctrflow.experiments.saving import require_free

    require_free(output)
    experiment = fit_model(config)
    result = experiment.summary.model_copy(update={"bundle": experiment.save(output)})
    print(result.model_dump_json() if as_json else summary.of_fit(result))


def retrain(config: Path, as_json: bool) -> None:
    """Continue training the champion on the data that is new to it."""
    _flow("retrain", config, as_json)


def tune(config: Path, as_json: bool, trials: int | None) -> None:
    """Search for better settings, and send the best trial through the gate."""
    _flow("tune", config, as_json, trials=trials)


def monitor(config: Path, as_json: bool) -> None:
    """Look for drift in new data, or in the request log."""
    _flow("monitor", config, as_json)


def score(config: Path, as_json: bool, data: str | None, output: str | None, **options: object) -> None:
    """Score files into one Parquet file, as a recorded run."""
    _flow("score", config, as_json, data=_absolute(data), output=_absolute(output), **options)


def ingest(config: Path, as_json: bool, data: str | None, watch: bool) -> None:
    """Feed new log files and click files to the store, which keeps live features current."""
    from ctrflow.serving.live.ingest import Watcher, ingest_once

    if watch:
        Watcher(config, _absolute(data)).run()
    else:
        result = ingest_once(config, _absolute(data))
        print(result.model_dump_json() if as_json else result)


def erase(config: Path, column: str, values: list[str]) -> None:
    """Make the live features forget keys, such as a user, and delete their events from the store."""
    from ctrflow.serving.live import commands

    print(commands.erase(config, column, values))


def _absolute(path: str | None) -> str | None:
    """A command's paths are relative to the current folder, but a config's are relative to the config's."""
    from ctrflow.data.sources.urls import is_url

    return path if not path or is_url(path) else str(Path(path).expanduser().absolute())


def refresh_cache(config: Path, as_json: bool) -> None:
    """Fit the champion's partial-sum caches to recent traffic, without training."""
    _flow("refresh-cache", config, as_json)


def clean(config: Path, as_json: bool, dry_run: bool) -> None:
    """Delete old stages, and old versions that no alias and no rollback needs."""
    _flow("clean", config, as_json, dry_run=dry_run)


def plan(config: Path, as_json: bool, retrain: bool, **hardware: int | None) -> None:
    """Show where training would put the embedding tables, each device's memory, and a step's traffic."""
    from ctrflow.cli.plan_text import describe
    from ctrflow.tasks.planning import plan_config

    found = plan_config(config, retrain, **hardware)
    print(found.model_dump_json() if as_json else describe(found))


def up(configs: list[Path], prefect_port: int, mlflow_port: int, **flags: object) -> None:
    """Start the Prefect dashboard, the MLflow UI, a worker with the schedules, and the model server."""
    from ctrflow.serving.settings import ServerSettings
    from ctrflow.stack import up as stack

    stack.up(
        configs, prefect_port, mlflow_port, _from_flags(ServerSettings, {"model": "", "workers": 1}, flags)
    )


def deploy(configs: list[Path], pool: str) -> None:
    """Put the flows, their schedules and their automations on a Prefect server that is running."""
    from ctrflow.flows.launch import deploy_configs

    deploy_configs(configs, pool)


def _flow(name: str, config: Path, as_json: bool, **parameters: object) -> None:
    """Runs the flow with this name, and prints its result."""
    from ctrflow.flows.launch import launch

    result = launch(name, config, **parameters)
    print(result.model_dump_json() if as_json else summary.of_result(result))


def init(
    data: str,
    label: list[str],
    positive: list[str] | None,
    output: Path | None,
    query: str | None,
    catalog: str | None,
    **form: object,
) -> None:
    """Look at the data, and write a commented config that runs as it is."""
    from ctrflow.data.inference.draft import draft_config

    if output and (output.exists() or not output.parent.is_dir()):
        cause = "exists, and may hold your edits" if output.exists() else "is in a folder that does not exist"
        raise ctrflow.InputError(f"{output} {cause}. Give -o another name.")
    text = draft_config(_location(data, query, catalog), label, positive, _file_format(form), output)
    if output:
        output.write_text(text, encoding="utf-8")
        log.info("Wrote %s. Read it, then: ctrflow run %s", output, shlex.quote(str(output)))
    else:
        sys.stdout.buffer.write(text.encode())


def predict(
    model: str,
    file: str,
    output: Path | None,
    replay: bool,
    query: str | None,
    catalog: str | None,
    device: Literal["cpu", "cuda"],
    **form: object,
) -> None:
    """Score a file: CSV with a score column, one line for each row."""
    from ctrflow.bundle.files import score_files
    from ctrflow.bundle.replaying import replay_files
    from ctrflow.bundle.scoring import Bundle
    from ctrflow.cli.scores import replacing, write_scores
    from ctrflow.data.sources.locations import find_data
    from ctrflow.registry.reference import locate

    files = find_data(_location(file, query, catalog), Path())
    bundle = Bundle(locate(model).folder, device, is_for_batches=True)
    with replacing(output, files) if output else nullcontext(sys.stdout) as out:
        scored = (replay_files if replay else score_files)(bundle, files, _file_format(form))
        rows = write_scores(bundle.signature, scored, out)
    if output:
        log.info("Wrote the scores of %s to %s.", counted(rows, "row"), output)


def serve(**flags: object) -> None:
    """Serve a model over HTTP and gRPC. Given a registered name, the server follows its champion."""
    from ctrflow.serving.runtime import supervisor
    from ctrflow.serving.settings import ServerSettings

    supervisor.serve(_from_flags(ServerSettings, {}, flags))


def export(model: str, to: str, output: Path) -> None:
    """Write a model repository for Triton Inference Server, which takes raw values."""
    from ctrflow.serving.triton.export import export_to_triton

    folder = export_to_triton(model, output)
    print(f"Wrote {folder}. Install its requirements.txt in Triton's Python, then:")
    print(f"  tritonserver --model-repository {shlex.quote(str(output))}")


def status(name: str, as_json: bool) -> None:
    """List a model's versions, and show its champion, its challenger and the latest A/B test."""
    from ctrflow.registry.entries import CHALLENGER
    from ctrflow.registry.reference import read_model
    from ctrflow.serving.live.commands import live_status
    from ctrflow.serving.status.monitor_notes import AbTestNote

    with read_model(name) as model:
        champion, challenger, versions = model.alias(), model.alias(CHALLENGER), model.versions()
        live = live_status(model, champion) if champion else None
        noted = AbTestNote.read(model)
    is_running = bool(noted and noted.is_running(champion, challenger))
    if as_json:
        listed = [version.model_dump(mode="json") for version in versions]
        fields = {"name": name, "champion": champion, "challenger": challenger, "versions": listed}
        test = noted and noted.test.model_dump(mode="json") | {"running": is_running}
        print(json.dumps(fields | {"live": live and live.model_dump(mode="json"), "ab_test": test}))
    else:
        table = summary.of_versions(name, champion, challenger, versions)
        print(*filter(None, [table, noted and summary.of_ab_test(noted, is_running), live]), sep="\n\n")


def promote(name: str, version: int | None, challenger: bool) -> None:
    """Make a version the champion: approve the challenger, or bypass the gate."""
    from ctrflow.tasks.aliases import promote_by_hand

    _tell(name, promote_by_hand(name, version, challenger))


def rollback(name: str, challenger: bool) -> None:
    """Make the previous champion the champion again, or withdraw the challenger."""
    from ctrflow.tasks.aliases import roll_back_by_hand

    _tell(name, roll_back_by_hand(name, challenger))


def _tell(name: str, move: "AliasMove") -> None:
    """Prints a promotion or a rollback, and announces it to Prefect."""
    print(f"{move.reason[0].upper()}{move.reason[1:]}.", flush=True)
    if not is_serving_install():
        from ctrflow.flows.launch import announce_move

        announce_move(name, move)
    elif move.notice:
        log.warning("Warning: no notification is sent, since this install has no Prefect.")


def _location(data: str, query: str | None, catalog: str | None) -> "Location":
    from pydantic import ValidationError

    from ctrflow.config.loading import explain
    from ctrflow.config.location import IcebergConfig, Location, SqlConfig

    try:
        if query is not None:
            return Location(sql=SqlConfig(url=data, query=query))
        if catalog is not None:
            return Location(iceberg=IcebergConfig(catalog=catalog, table=data))
        return Location(path=data)
    except ValidationError as error:
        raise ctrflow.InputError(explain(error)) from None


def _file_format(flags: dict[str, object]) -> "FileFormat":
    from ctrflow.config.data import FileFormat

    return _from_flags(FileFormat, {}, flags)


def _from_flags(kind: type[R], defaults: dict[str, object], flags: dict[str, object]) -> R:
    """Builds a record from `defaults` and the flags that were given. An InputError names any bad flag."""
    from pydantic import ValidationError

    from ctrflow.config.loading import explain

    try:
        return kind.model_validate(defaults | {key: v for key, v in flags.items() if v is not None})
    except ValidationError as error:
        raise ctrflow.InputError(explain(error, as_flag=True)) from None
