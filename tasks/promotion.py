"""Running the schema check and the gate against the registry's champion, and recording their findings."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.config.schema import Config
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.errors import CtrflowError, InputError
from ctrflow.evaluation.gate.judge import History, judge, slice_columns
from ctrflow.evaluation.gate.schema import find_changes
from ctrflow.evaluation.gate.verdict import Verdict
from ctrflow.evaluation.reports.verdict import to_markdown
from ctrflow.registry.amending import add_to_run
from ctrflow.registry.entries import REASON
from ctrflow.registry.tracking import Point, RunLog, log_run
from ctrflow.registry.versions import CHALLENGER, CHAMPION, NoSuchModel, RegisteredModel, open_model
from ctrflow.tasks.evaluation_log import key_part
from ctrflow.tasks.run_log import describe_data
from ctrflow.training.checkpoints.handover import Parent

log = logging.getLogger(__name__)

_ALIASES = {"promoted": CHAMPION, "waiting": CHALLENGER}  # the alias that each outcome earns
EARLIER_CHAMPIONS = 10  # the gate may compare a changed click rate with the data of this many champions


def compare_with_champion(
    config: Config, source: Source, split: Path, profile: Path, tags: Mapping[str, str]
) -> None:
    """Runs the schema check. It raises an InputError if the data is broken or does not fit the champion.

    Before it raises, it logs a failed MLflow run with these `tags` and the profile. Lesser changes only warn.
    """
    slice_columns(SplitSummary.read(split), config.promotion, config.evaluation)  # a typo stops the run now
    try:
        with open_model(config.name) as model:
            champion = model.bundle(version) if (version := model.alias()) else None
    except NoSuchModel:
        return
    changes = find_changes(champion, source, split, profile) if champion else []
    stops = [c.text for c in changes if c.stops and config.promotion.on_schema_change == "stop"]
    for change in changes:
        if change.text not in stops:
            log.warning("Warning: %s", change.text)
    if stops:
        run = describe_data(config, split, profile, {**tags, REASON: " ".join(stops)})
        log_run(config.name, "refused data", run, "FAILED")  # so that the user can look at the profile
        raise InputError(
            f"The data does not fit the champion, version {version}:"
            + "".join(f"\n  {text}" for text in stops)
            + f"\nPlots are in {profile}. If this is intended, set promotion.on_schema_change to warn."
        )


def promote_if_better(config: Config, version: int, source: Source, split: Path) -> tuple[Verdict, str]:
    """Judges a registered version, and gives it the alias that it earns. Returns the verdict and its report.

    Judging takes long, so no lock is held meanwhile. If the champion changes in that time, the version is
    judged again, against the new champion.
    """
    with open_model(config.name) as model:
        while True:
            champion = model.alias()
            if champion == version:  # the version's run keeps the report of its promotion
                verdict = Verdict(outcome="unchanged", reason=f"version {version} is already the champion")
                return verdict, to_markdown(verdict, config.name, version, champion)
            if cause := model.why_barred(version):
                return _refuse_withdrawn(model, version, cause, champion)
            verdict = _judge(model, version, champion, config, source, split)
            gate_reason = verdict.reason
            if verdict.outcome == "waiting":
                reason = f"{gate_reason}; {model.how_to_approve(version)}"
                verdict = verdict.model_copy(update={"reason": reason})
            report = _record(verdict, config.name, version, champion)
            # The alias moves last, so that a run that fails has moved nothing.
            if model.settle(
                version,
                champion,
                _ALIASES.get(verdict.outcome),
                gate_reason,
                verdict.decay,
                verdict.other_decays,
                is_inconclusive=verdict.outcome == "inconclusive",
            ):
                _record_outcome(verdict, config.name, version)
                return verdict, report
            log.info("%-9s the registry changed meanwhile; judging again", "gate")


def _refuse_withdrawn(
    model: RegisteredModel, version: int, cause: str, champion: int | None
) -> tuple[Verdict, str]:
    """Rejects a version that has, or continues, withdrawn weights. Returns the verdict and its report."""
    reason = (
        f"{cause}, and the gate never brings withdrawn weights back; "
        f"to promote it all the same, run `ctrflow promote {model.name} {version}`"
    )
    verdict = Verdict(outcome="rejected", reason=reason)
    if model.version(version).withdrawn:  # its stored reason and report say more, so they stay
        return verdict, to_markdown(verdict, model.name, version, champion)
    model.reject_barred(version, reason)
    _record_outcome(verdict, model.name, version)
    return verdict, _record(verdict, model.name, version, champion)


def _judge(
    model: RegisteredModel, version: int, champion: int | None, config: Config, source: Source, split: Path
) -> Verdict:
    """Runs the gate on the registry's copies of both bundles."""
    champion_bundle = model.bundle(champion) if champion else None
    history = _history(model, champion) if champion else History()
    return judge(
        model.bundle(version),
        champion_bundle,
        source,
        split,
        config.promotion,
        config.evaluation,
        history,
        config.train.device,
    )


def _history(model: RegisteredModel, champion: int) -> History:
    def past() -> Past:
        return Parent(champion, model.bundle(champion), model.handover(champion)).past

    def earlier_data() -> Iterator[SplitSummary]:
        for version in reversed(model.earlier_champions()[-EARLIER_CHAMPIONS:]):
            with suppress(InputError):  # the version may have been deleted
                yield Manifest.read(model.bundle(version)).data

    registered = model.version(champion)
    return History(registered.decay, past, earlier_data, registered.other_decays)


def _record(verdict: Verdict, name: str, version: int, champion: int | None) -> str:
    """Adds the verdict to the version's MLflow run, and returns the verdict's report in Markdown."""
    report = to_markdown(verdict, name, version, champion)
    run = RunLog(
        params={},
        tags={"ctrflow.judged_against": str(champion or "none")},
        points=[
            Point(f"gate/tasks/{key_part(check.task)}/{figure}" if check.task else f"gate/{figure}", value)
            for check in verdict.checks
            for figure, value in check.figures.items()
        ],
        documents={
            "gate/verdict.md": report,
            f"gate/against-{champion or 'none'}.md": report,
            "gate/verdict.json": verdict.model_dump_json(indent=1),
        },
        plots={},
    )
    add_to_run(name, version, run, replaces=("gate/",))
    return report


def _record_outcome(verdict: Verdict, name: str, version: int) -> None:
    """Tags the version's run with the outcome. An alias may have moved by now, so a failure only warns."""
    try:
        add_to_run(name, version, RunLog({}, {"ctrflow.outcome": verdict.outcome}, [], {}, {}))
    except CtrflowError as error:
        log.warning("Warning: the outcome did not reach the version's run: %s", error)
