"""What the commands print of their results."""

from datetime import UTC, datetime

import pytest

from ctrflow.cli import summary
from ctrflow.evaluation.drift.baseline import Auc
from ctrflow.evaluation.drift.detection import Drift
from ctrflow.registry.versions import Version
from ctrflow.serving.status.monitor_notes import AbTestNote
from ctrflow.tasks.monitor_result import MonitorResult
from tests.serving.status_scene import ab_test


@pytest.mark.parametrize("width", [80, 130])
def test_status_wraps_reasons_under_their_column_and_warns_of_comparing(monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    reason = "log loss 0.4091 against the champion's 0.3938 on 398 rows that neither has seen; " * 3 + "end"
    fields = {"created": datetime.now(UTC), "run_id": None, "auc": 0.7, "logloss": 0.4, "reason": reason}
    fields |= {"other_decays": {}, "trained_through": datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC)}
    versions = [Version(version=n, withdrawn=False, approvable=False, decay=0, **fields) for n in (1, 2)]
    table, note = summary.of_versions("ads", 1, None, versions).split("\n\n")
    _, trained, head, *lines = table.splitlines()
    assert trained == "The champion was trained through 2024-05-06 07:08 UTC."
    assert width - 12 < max(map(len, [*lines, *note.splitlines()])) <= width
    assert " ".join(line[head.index("reason") :] for line in lines) == f"{reason} {reason}"
    assert "own test rows" in note


def test_the_monitor_gives_each_finding_a_wrapped_paragraph(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    test, auc = ab_test(1, 2, lift=1), Auc(value=0.7, variance=0.001, rows=4000, clicks=900)
    result = MonitorResult(
        name="ads",
        version=1,
        reason="all of it",
        drift=Drift(rows=4000, findings=(), auc=auc, baseline_auc=auc),
        drift_reason="nothing has drifted",
        traffic_reason="none of 12 requests failed",
        ab_test=test,
        ab_test_reason=str(test),
    )
    assert summary.of_result(result).splitlines()[1:8] == [
        "ads: no drift (version 1)",
        "Drift     Nothing has drifted.",
        "AUC       It is 0.7000 on 4,000 labelled rows, and was 0.7000 on the champion's",
        "          test rows.",
        "Traffic   None of 12 requests failed.",
        "A/B test  undecided: neither version 2 nor version 1 is shown to have the better",
        "          click rate yet.",
    ]
    assert "drift_reason" not in result.model_dump_json()


def test_status_names_the_outcome_of_an_ab_test():
    note = AbTestNote(time=datetime(2024, 5, 6, tzinfo=UTC), test=ab_test(1, 2, lift=1))
    assert summary.of_ab_test(note, True).startswith(
        "A/B test, as of 2024-05-06 00:00 UTC: undecided. Neither"
    )
