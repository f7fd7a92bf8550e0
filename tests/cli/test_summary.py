"""The words in which the terminal shows a flow's result."""

from types import SimpleNamespace

from ctrflow.cli import summary
from ctrflow.evaluation.gate.verdict import Check
from ctrflow.evaluation.metrics.importance import ColumnImportance, Importance
from ctrflow.evaluation.reports import plots
from ctrflow.tasks import training_summary

NAMES = [f"long_view rate(user_active_degree x upload_type x category, {window})" for window in ("1h", "1d")]
IMPORTANCE = Importance(
    rows=200,
    columns=[
        ColumnImportance(column=name, logloss_rise=0.04, standard_error=0, auc_drop=0) for name in NAMES
    ],
)


def test_the_features_that_a_model_relies_on_are_named_whole():
    figures = (
        "auc",
        "logloss",
        "pr_auc",
        "calibration_error",
        "predicted_over_observed",
        "normalized_entropy",
    )
    result = SimpleNamespace(
        **dict.fromkeys(("weight", "users", "ranking")),
        metrics=SimpleNamespace(**dict.fromkeys(figures, 0.5)),
        tasks={},
        slices=(),
        importance=IMPORTANCE,
    )
    listed = f'"{NAMES[0]}" +0.04, "{NAMES[1]}" +0.04 (log loss when shuffled)'
    assert list(training_summary._quality_lines(result))[-1] == ("Relies on", listed)
    assert [tick.get_text() for tick in plots._importance(IMPORTANCE).axes[0].get_yticklabels()] == NAMES


def test_a_check_that_all_labels_agree_on_is_named_once():
    checks = [
        Check(
            name=name,
            status="failed" if (name, task) == ("log loss", "liked") else "passed",
            reason="",
            task=task,
        )
        for task in (None, "liked")
        for name in ("rows", "log loss")
    ]
    checks.append(Check(name="parity", status="passed", reason=""))
    listed = summary.of_checks(checks, ["clicked", "liked"])
    assert listed == "failed: log loss of liked; passed: rows, log loss of clicked, parity"
    assert summary.of_checks(checks[:2], []) == "passed: rows, log loss"
