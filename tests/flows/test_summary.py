"""What the commands print of their results."""

from datetime import UTC, datetime

import pytest

from ctrflow.cli import summary
from ctrflow.registry.versions import Version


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
