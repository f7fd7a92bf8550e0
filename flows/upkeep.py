"""The flows that look after a model without training it."""

from typing import Literal

from prefect import flow
from prefect.client.schemas.objects import State
from pydantic import PositiveInt

from ctrflow.flows.redacting import Location, redacting_flow
from ctrflow.flows.running import options, run_flow, run_flow_once
from ctrflow.tasks.aliases import AliasMove, promote_by_hand, roll_back_by_hand
from ctrflow.tasks.cleaning import clean_up
from ctrflow.tasks.monitor_result import MonitorResult
from ctrflow.tasks.monitoring import look_for_drift
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.reporting import announce
from ctrflow.tasks.results import CleanResult, MoveResult, RefreshResult, ScoreResult
from ctrflow.tasks.scoring import score_to_parquet


@flow(**options("monitor"))
def monitor(config: str) -> State[MonitorResult]:
    """Compare recent traffic with the champion's baseline, and emit `ctrflow.drift` if it has moved.

    Args:
        config: The path of the pipeline's YAML file, on the worker.
    """
    return run_flow(config, look_for_drift)


@redacting_flow(**options("score"))
def score(
    config: str,
    data: Location = None,
    output: Location = None,
    keep: list[str] | None = None,
    version: PositiveInt | None = None,
    replay: bool = False,
    device: Literal["cpu", "cuda"] | None = None,
) -> State[ScoreResult]:
    """Score files into one Parquet file.

    Args:
        config: The path of the pipeline's YAML file, on the worker.
        data: A file, folder, glob or URL. The default is the config's score.path, which is the place for a
            URL with a password or a signature.
        output: The Parquet file to write, in which {date} stands for today. The default is score.output.
        keep: Columns of ids to copy beside the scores. The default is score.keep.
        version: The default is the champion.
        replay: For live features, count the rows as events too, as training does. They need times and labels.
        device: The device that runs the model. The default is score.device.
    """

    def work(pipeline: Pipeline) -> ScoreResult:
        paths, settings = pipeline.score_paths(data, output), pipeline.written.score
        return score_to_parquet(
            pipeline.name,
            version,
            *paths,
            keep or settings.keep,
            pipeline.base,
            replay,
            device or settings.device,
            pipeline.written.data,
        )

    return run_flow(config, work)


@flow(**options("refresh-cache"))
def refresh_cache(config: str) -> State[RefreshResult]:
    """Fit the champion's caches to recent traffic. Its weights and its scores stay as they are.

    Args:
        config: The path of the pipeline's YAML file, on the worker.
    """
    from ctrflow.tasks.refreshing import refresh  # it brings torch, which a rollback should not wait for

    return run_flow(config, refresh)


@flow(**options("clean"))
def clean(config: str, dry_run: bool = False) -> State[CleanResult]:
    """Delete old stages, and old versions that no alias and no rollback needs.

    Args:
        config: The path of the pipeline's YAML file, on the worker.
        dry_run: Only report what would be deleted.
    """
    return run_flow(config, lambda pipeline: clean_up(pipeline, dry_run), uses_stages=False)


@flow(**options("promote"))
def promote(
    name: str, version: PositiveInt | None = None, challenger: bool = False, if_waiting: bool = False
) -> State[MoveResult]:
    """Approve the challenger that is waiting, or make any version the champion, bypassing the gate.

    Args:
        name: The registered model.
        version: Leave it empty to approve the challenger.
        challenger: Make the version the challenger instead, for a shadow or a canary.
        if_waiting: Fail, and do not bypass the gate, if the version does not wait for approval.
    """
    outcome = "made challenger" if challenger else "unchanged"
    return run_flow_once(
        lambda: _announced(name, promote_by_hand(name, version, challenger, if_waiting), outcome)
    )


@flow(**options("rollback"))
def rollback(name: str, challenger: bool = False) -> State[MoveResult]:
    """Return to the previous champion.

    Args:
        name: The registered model.
        challenger: Withdraw the challenger instead.
    """
    return run_flow_once(
        lambda: _announced(name, roll_back_by_hand(name, challenger), "challenger withdrawn")
    )


def _announced(name: str, move: AliasMove, otherwise: str) -> MoveResult:
    """Announce a change of the champion, and return the result. Other moves have the outcome `otherwise`."""
    outcome = otherwise
    if move.notice:
        announce(move.notice, name, move.version, move.reason)
        outcome = "promoted" if move.notice == "promotion" else "rolled back"
    return MoveResult(name=name, version=move.version, reason=move.reason, outcome=outcome)
