"""The monitor's look at a canary: measuring the A/B test, announcing its outcome, and promoting a winner."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from ctrflow.config.operations import AbTestConfig
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.columns import label_columns
from ctrflow.evaluation.ab_test.measuring import Contenders, measure_ab_test
from ctrflow.evaluation.ab_test.result import METRIC_NAMES, AbTest
from ctrflow.evaluation.drift.request_labels import RequestLabels
from ctrflow.evaluation.drift.window import files_so_far, written_within
from ctrflow.registry.versions import CHALLENGER, RegisteredModel, open_model
from ctrflow.serving.status.monitor_notes import AbTestNote
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.reporting import announce, not_fatal


class JudgedTest(NamedTuple):
    """An A/B test, and what the monitor did about it."""

    test: AbTest
    is_promoted: bool
    refusal: str | None = None  # why a challenger that has won was not promoted, although the config asks

    @property
    def reason(self) -> str:
        """The outcome and what was done, as a clause."""
        if self.refusal:
            return f"{self.test}, but it is not promoted, since {self.refusal}"
        return str(self.test) + ", and is now the champion" * self.is_promoted


def judge_canary(pipeline: Pipeline, champion: int, files: Sequence[DataFile]) -> JudgedTest | None:
    """Compares the challenger with the champion in the request log's `files`, which are newest first.

    Returns None if there is no challenger, or if no request of its canary has a label.
    """
    config = pipeline.written
    with open_model(pipeline.name) as model:
        if not (config.monitor.labels and (challenger := model.alias(CHALLENGER))):
            return None
        versions = Contenders(champion, model.twins(champion), challenger)
        age = time.time() - model.version(challenger).created.timestamp()
    label, *others = label_columns(config.data)
    label_files = written_within(age, files_so_far(config.monitor.labels, pipeline.base))
    read_labels = partial(RequestLabels.read, label_files, label, others)
    test = measure_ab_test(
        versions, written_within(age, files), label.name, read_labels, config.ab_test.metric
    )
    if not test:
        return None
    with open_model(pipeline.name) as model:
        judged = act_on(test, model, config.ab_test)
    with not_fatal("the A/B test's result", "the registry"), open_model(pipeline.name) as model:
        _record(judged, versions, model)
    return judged


def act_on(test: AbTest, model: RegisteredModel, config: AbTestConfig) -> JudgedTest:
    """Promotes a challenger that has won, if the config asks for that and nothing speaks against it."""
    if not (config.promote and test.outcome == "challenger won"):
        return JudgedTest(test, False)
    if doubt := _why_not_promote(test, config):
        return JudgedTest(test, False, doubt)
    version, line = test.challenger.version, test.line(test.metric)
    reason = (
        f"won an A/B test against version {test.champion.version}, with a {METRIC_NAMES[test.metric]} of "
        f"{line.challenger} against {line.champion} (95% interval of the difference: {line.interval})"
    )
    if not model.approve_winner(version, test.champion.version, reason):
        return JudgedTest(
            test, False, "only a challenger that has passed the gate and still waits is approved"
        )
    announce("promotion", model.name, version, f"version {version} {reason}")
    return JudgedTest(test, True)


def _why_not_promote(test: AbTest, config: AbTestConfig) -> str | None:
    least = timedelta(seconds=config.min_duration.seconds)
    if test.end - test.start < least or test.days < least.days:
        return f"the test has not run for {config.min_duration} (ab_test.min_duration)"
    if test.may_be_lost_labels:
        return "lost labels may explain the win"
    if test.click_rate and test.click_rate.better == "champion":
        return "its click rate is shown to be lower"
    # As the champion, it would fail the requests that it now hands over.
    if test.last_fallback and test.last_fallback > test.end - least:
        return f"the champion had to answer some of its requests within the test's last {config.min_duration}"
    return None


def _record(judged: JudgedTest, versions: Contenders, model: RegisteredModel) -> None:
    """Notes the result on the model, and announces each outcome once for each test."""
    test, before = judged.test, AbTestNote.read(model)
    is_same_test = before and any(before.is_running(twin, versions.challenger) for twin in versions.twins)
    announced = before.announced if before and is_same_test and before.test.percent == test.percent else ()
    is_news = test.is_decided and test.outcome not in announced
    if is_news and announce("ab_test", model.name, test.challenger.version, judged.reason):
        announced += (test.outcome,)
    AbTestNote(time=datetime.now(UTC), test=test, refusal=judged.refusal, announced=announced).write(model)
