"""The monitor beside a real server: refused requests, and a canary from its first request to a promotion."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from ctrflow.cli import commands
from ctrflow.config.operations import AbTestConfig
from ctrflow.registry.versions import CHALLENGER, CHAMPION, open_model
from ctrflow.serving.status.monitor_notes import LiveAuc, MonitorNote
from ctrflow.tasks import ab_testing
from tests.flows.project import Project, events, newest_artifact
from tests.processes import call, serving, wait_for
from tests.registry.versions import add_version
from tests.serving.status_scene import ab_test
from tests.synthetic import click_log

MONITOR = {"request_log": "requests", "labels": "labels.csv", "auc_drop": 1}


@pytest.fixture
def project(tmp_path, prefect_url):
    (made := Project(tmp_path / "project")).add_day(0)
    return made


@pytest.mark.slow
def test_refused_requests_are_a_finding_even_if_nothing_has_drifted(project, prefect_url, home):
    project.configure(monitor={"request_log": "requests"})
    project.run("run")
    rows = click_log(1120, seed=5).to_pylist()
    with serving("ads", "--request-log", project.folder / "requests") as server:
        for number in range(612):
            body = (
                rows[10 * number : 10 * number + 10]
                if number < 112
                else [{"price": 1, "city": "a", "tags": ""}]
            )
            call(f"{server.url}/invocations", {"dataframe_records": body})
    found = project.run("monitor")
    traffic = found["traffic"]
    assert (found["drifted"], found["has_errors"], traffic["requests"], traffic["errors"]) == (
        False,
        True,
        612,
        500,
    )
    assert traffic["start"] < found["window_start"] < found["window_end"] < traffic["end"]
    assert 0 < traffic["median_ms"] <= traffic["p99_ms"]
    cause = '400 bad request: the column "user" is missing'
    assert f"500 of 612 requests failed (81.7%), all with {cause}" in found["reason"]
    report = newest_artifact(prefect_url, "monitor-ads")["data"]
    assert report.splitlines()[0].endswith(": errors") and f"| {cause} | 500 |" in report
    assert cause in wait_for(lambda: events(prefect_url, "ctrflow.errors"))[-1]["payload"]["reason"]

    shutil.move(home / "traffic", project.folder / "shared")
    assert "Errors are not checked" in project.run("monitor")["reason"]
    project.configure(monitor={"request_log": "requests", "traffic": "shared", "error_rate": 0.9})
    calm = project.run("monitor")
    assert (calm["has_errors"], calm["traffic"]["errors"]) == (False, 500)
    (project.folder / "shared/ads/other.sqlite").write_text("no database")
    damaged = project.run("monitor")
    assert damaged["drift"]["rows"] == 1120 and "other.sqlite cannot be read" in damaged["reason"]


@pytest.mark.slow
def test_a_canary_is_measured_by_user_and_its_winner_is_promoted_when_asked(project, prefect_url, capsys):
    project.run("run")
    project.configure(monitor=MONITOR, promotion={"approval": "manual"}, train={"seed": 7})
    assert project.run("run")["outcome"] == "waiting"
    rng, rows, labels, arms = np.random.default_rng(0), click_log(5, seed=5).to_pylist(), [], {}
    with serving(
        "ads", "--canary", 40, "--shadow", 20, "--request-log", project.folder / "requests"
    ) as server:
        for number, user in enumerate(rng.integers(500, size=1500).tolist()):
            headers = {"X-Request-Id": f"r{number}", "X-Routing-Key": f"user {user}"}
            version = call(f"{server.url}/invocations", {"instances": rows}, headers)[2]["X-Model-Version"]
            assert arms.setdefault(user, version) == version
            rate = {"1": 0.2, "2": 0.35}[version]
            labels += [(f"r{number}", row, int(rng.random() < rate), version) for row in range(len(rows))]
        named = {"inputs": [{"name": n, "datatype": "BYTES", "shape": [1], "data": ["1"]} for n in rows[0]]}
        assert call(f"{server.url}/v2/models/ads/versions/2/infer", named | {"id": "named"})[0] == 200
    names = ("ctrflow_request_id", "ctrflow_row", "clicked", "version")
    table = pa.table(dict(zip(names, zip(*labels, ("named", 0, 1, ""), strict=True), strict=True)))
    pyarrow.csv.write_csv(table, project.folder / "labels.csv")
    assert not any("user 7" in str(pq.read_table(f).to_pydict()) for f in project.folder.glob("requests/*/*"))

    before = len(events(prefect_url, "ctrflow.ab_test"))
    found = project.run("monitor")
    test = found["ab_test"]
    for role, version in (("champion", "1"), ("challenger", "2")):
        clicks = [label[2] for label in labels if label[3] == version]
        assert (test[role]["users"], test[role]["rows"]) == (list(arms.values()).count(version), len(clicks))
        assert test[role]["click_rate"] == pytest.approx(np.mean(clicks))
    assert 0 < test["click_rate"]["low"] < 0.15 < test["click_rate"]["high"]
    assert (test["outcome"], found["promoted"]) == ("challenger won", False)
    assert "| Click rate |" in newest_artifact(prefect_url, "monitor-ads")["data"]
    commands.status("ads", False)
    printed = " ".join(capsys.readouterr().out.split())
    assert "challenger won. Version 2, the challenger, has a better click rate" in printed

    project.configure(monitor=MONITOR, ab_test={"promote": True, "min_duration": "0.1s"})
    assert project.run("monitor")["promoted"]
    commands.status("ads", True)
    status = json.loads(capsys.readouterr().out)
    assert (status["champion"], status["challenger"], status["ab_test"]) == (
        2,
        None,
        test | {"running": False},
    )
    assert len(wait_for(lambda: events(prefect_url, "ctrflow.ab_test")[before:])) == 1
    with open_model("ads") as model:
        assert "won an A/B test against version 1" in model.moves()[-1].reason
        assert [(p.version, p.auc) for p in LiveAuc.read(model).points] == [
            (1, round(found["drift"]["auc"]["value"], 4))
        ]
        assert MonitorNote.read(model).version == 1
        assert model.rollback() == 1


@pytest.mark.parametrize(
    ("config", "changes", "doubt"),
    [
        ({"promote": False}, {}, "has a better click rate"),
        ({}, {"lift": 1}, "neither"),
        ({}, {"users": 1000}, "cannot be compared"),
        ({"min_duration": "9d"}, {}, "has not run for 9d"),
        ({}, {"days": 2}, "has not run for 7d"),
        ({}, {"labelled": 0.85}, "lost labels may explain"),
        (
            {},
            {"lift": 0.8, "metric": "logloss", "outcome": "challenger won"},
            "click rate is shown to be lower",
        ),
        ({}, {"fallback_rows": 1, "last_fallback": "2100-01-01T00:00Z"}, "had to answer"),
        ({}, {"challenger": 3}, "has passed the gate and still waits"),
    ],
)
def test_what_keeps_a_challenger_from_being_promoted(built, tmp_path, config, changes, doubt):
    for number in (1, 2, 3):
        add_version(built, tmp_path, number)
    with open_model("ads") as model:
        model.settle(1, None, CHAMPION, "it passed")
        model.settle(2, 1, CHALLENGER, "it passed")
        model.make_challenger(challenger := changes.pop("challenger", 2))
        test = ab_test(1, challenger, **changes)
        judged = ab_testing.act_on(test, model, AbTestConfig(**{"promote": True} | config))
        assert (judged.is_promoted, model.alias()) == (False, 1) and doubt in judged.reason
