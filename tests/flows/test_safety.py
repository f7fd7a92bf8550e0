"""Faults in the data, from the command line with real Prefect and MLflow: no bad model gets in, and no
good one is locked out.
"""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from sklearn.metrics import log_loss

import ctrflow
from ctrflow.data.splitting.clocks import DAY as SECONDS
from ctrflow.registry.notes import LastRun
from ctrflow.registry.versions import open_model
from ctrflow.tasks.aliases import promote_by_hand, roll_back_by_hand
from tests.flows.project import DAY, Project, events
from tests.processes import call_prefect, wait_for
from tests.synthetic import click_log

pytestmark = pytest.mark.slow

START = 1_700_006_400
FEATURES = {"dense": ["price", "recent"]}
FRESH = click_log(seed=99).append_column("recent", pa.array(np.zeros(DAY)))


def day(number, **changes):
    """`changes` give columns from the day's other columns."""
    log = click_log(DAY, seed=number)
    rows = {name: log[name] for name in log.column_names} | {"clicked": log["clicked"].to_numpy()}
    rows["time"] = START + number * SECONDS + np.arange(DAY) * (SECONDS / DAY)
    rows["recent"] = np.random.default_rng(number).poisson(0.1, DAY)
    return pa.table(rows | {name: change(rows) for name, change in changes.items()})


def loss(model):
    return log_loss(FRESH["clicked"], ctrflow.load(model).predict(FRESH))


def told(server, notice):
    return wait_for(lambda: events(server, f"ctrflow.{notice}"))[0]["payload"]


def newest_run(server):
    """The name of its state, and whether it is tagged as needing attention."""
    run = call_prefect(f"{server}/flow_runs/filter", {"sort": "START_TIME_DESC"})[0]
    return run["state_name"], "needs-attention" in run["tags"]


@pytest.fixture
def project(tmp_path, prefect_url):
    (project := Project(tmp_path / "project", features=FEATURES)).add_day(0, day(0))
    return project


def test_a_leak_is_held_and_a_champion_that_learnt_it_is_replaced(project, prefect_url):
    project.run("retrain")
    good = loss("ads")
    for number in (1, 2):
        project.add_day(number, day(number, recent=lambda rows: rows["recent"] + rows["clicked"]))
    held = project.run("retrain")
    assert (held["outcome"], held["champion"]) == ("inconclusive", 1)
    with open_model("ads") as model:
        last = LastRun.read(model, "retrain")
    assert (last.outcome, last.is_held, last.version) == ("inconclusive", True, held["version"])
    assert newest_run(prefect_url) == ("Held", True)
    assert told(prefect_url, "held")["reason"].startswith('column "recent" alone has an AUC of 0.9')

    promote_by_hand("ads", held["version"], False)
    assert loss("ads") > 2 * good
    for number in (1, 2):
        project.add_day(number, day(number))
    assert project.run("retrain")["promoted"]
    assert loss("ads") < 1.05 * good


def test_a_lasting_fall_of_the_click_rate_is_announced_and_then_accepted(project, prefect_url):
    project.run("retrain")
    outcomes = []
    for numbers in ([1], [2, 3]):
        for n in numbers:
            project.add_day(n, day(n, clicked=lambda rows: rows["clicked"] * (np.arange(DAY) % 5 < 2)))
        outcomes.append(project.run("retrain")["outcome"])
    assert outcomes == ["inconclusive", "promoted"]
    assert "labels may be missing" in told(prefect_url, "held")["reason"]
    assert ctrflow.load("ads").predict(FRESH).mean() == pytest.approx(
        0.4 * np.mean(FRESH["clicked"]), rel=0.15
    )


@pytest.mark.parametrize("command", ["retrain", "run"])
def test_a_champion_that_learnt_a_day_stamped_next_year_is_replaced(project, command):
    project.add_day(1, day(1, time=lambda rows: rows["time"] + 365 * SECONDS))
    refused = project.start(command)
    assert (refused.wait(), "day-1.csv, row 1, column time: 2024-11" in refused.log) == (2, True)

    project.configure(features=FEATURES, data={"max_gap": "400d"})
    assert project.run(command)["promoted"]
    project.configure(features=FEATURES)
    for number in (1, 2):
        project.add_day(number, day(number))
    assert project.run(command)["promoted"]


def test_a_copy_sways_no_verdict_and_being_stuck_is_announced(project, prefect_url):
    project.configure(features=FEATURES, data={"time": None})
    first = project.run("run")
    for number in (1, 2, 3, 4):
        project.add_day(number, day(0).take(np.random.default_rng(number).permutation(DAY)))
        if number == 1:  # this run's champion knows the first copy, so three more make it stuck
            again = project.run("run")
            assert (again["rows"], again["metrics"]) == (first["rows"], first["metrics"])
        idle = project.run("retrain")
        assert (idle["outcome"], "stuck" in idle["reason"]) == ("unchanged", number == 4)
    assert "train on all files with `ctrflow run`" in told(prefect_url, "stuck")["reason"]
    assert newest_run(prefect_url) == ("Stuck", True)


def test_late_clicks_alone_are_learnt(project):
    project.run("retrain")
    user = np.argmin([np.mean(FRESH["clicked"].filter(np.array(FRESH["user"]) == n)) for n in range(40)])
    rows = FRESH.filter(np.array(FRESH["user"]) == user)
    before = ctrflow.load("ads").predict(rows).mean()
    project.add_day(0, day(0, clicked=lambda rows: rows["clicked"] | (np.array(rows["user"]) == user)))
    assert project.run("retrain")["promoted"]
    assert ctrflow.load("ads").predict(rows).mean() > before + 0.3


def test_a_side_table_alone_reaches_the_champion_and_can_be_rolled_back(project):
    def write_users(ages):
        pyarrow.csv.write_csv(pa.table({"user": range(len(ages)), "age": ages}), project.folder / "users.csv")

    def score(**values):
        return ctrflow.load("ads").predict([FRESH[:1].to_pylist()[0] | {"user": 40, **values}])[0]

    project.configure(
        features={"dense": ["price", "age"]}, data={"join": [{"path": "users.csv", "key": "user"}]}
    )
    write_users(ages := [*range(20, 60)])
    project.run("retrain")
    without, given = score(), score(age=90)
    write_users([*ages, 90])
    assert project.run("retrain")["promoted"]
    assert score() == given != without
    assert project.run("retrain")["reason"] == "no new data since the champion"

    roll_back_by_hand("ads", False)
    project.add_day(1, day(1))
    assert project.run("retrain")["promoted"]


def test_a_new_feature_trains_on_older_files_and_waits_for_its_callers(project):
    project.configure()
    project.add_day(0, day(0).drop_columns("recent"))
    project.run("retrain")
    project.configure(features=FEATURES)
    project.add_day(1, day(1))
    waiting = project.run("retrain")
    assert (waiting["outcome"], waiting["champion"], sum(waiting["rows"].values())) == ("waiting", 1, 2 * DAY)
    assert 'it needs the column "recent"' in waiting["reason"]
    assert promote_by_hand("ads", None, False).version == 2
