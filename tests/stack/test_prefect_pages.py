"""What Prefect's dashboard tells a user under a real `ctrflow up`, in a real browser."""

import os
import re
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from ctrflow.registry.versions import CHALLENGER, open_model
from tests import forks
from tests.flows.project import Project
from tests.processes import wait_for
from tests.registry.versions import add_version
from tests.stack import browser
from tests.stack.running_up import answers, call, running_up

pytestmark = pytest.mark.slow


@pytest.fixture
def page():
    with browser.open_page() as page:
        yield page


def follow(page, title):
    page.goto(page.get_by_role("link", name=title).get_attribute("href"))


def log_of(up, run):
    return str(call(f"{up.api}/logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}})[1])


def open_report(page, up, run, key):
    page.goto(f"{up.prefect}/v2/runs/flow-run/{run}")
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name=re.compile(key)).first.click()
    expect(report := page.get_by_test_id("markdown-display")).to_contain_text("This is how things stood at")
    return wait_for(report.text_content, 20, pause=0.5)  # it is empty while the page draws it again


def test_a_waiting_version_is_approved_and_a_failed_run_is_understood_from_their_reports(page, tmp_path):
    (project := Project(tmp_path / "project", promotion={"approval": "manual"})).add_day(0)
    with running_up(project) as up:
        browser.sign_in(page, up.link("Prefect"))
        page.goto(f"{up.prefect}/v2/deployments/deployment/{up.deployment('retrain').rpartition('/')[2]}/run")
        page.get_by_role("textbox", name="Run Name").fill("my first try")
        waiting = browser.submit(page, up.prefect, "Waiting")
        wait_for(lambda: "waiting (version 1). Log loss" in log_of(up, waiting), pause=0.5)

        text = open_report(page, up, waiting, "retrain-ads")
        assert "day-0.csv" in text and "ctrflow promote" not in text and str(tmp_path) not in text
        browser.picture(page, "report")
        follow(page, "Approve version 1")
        browser.submit(page, up.prefect, "Promoted")
        with open_model("ads") as model:
            assert model.alias() == 1

        day = project.add_day(1)
        os.truncate(day, day.stat().st_size - 30)
        os.utime(day, (0, 0))
        failed = call(f"{up.deployment('retrain')}/create_flow_run", {})[1]["id"]
        wait_for(lambda: "retrain of ads: failed. logs/day-1.csv, row 4000" in up.output, pause=0.5)
        text = open_report(page, up, failed, "retrain-ads")
        assert "logs/day-1.csv, row 4000" in text and "seems to be cut short" in text
        assert str(tmp_path) not in text
        browser.picture(page, "failure")
        wait_for(lambda: "Engine execution exited" in log_of(up, failed), pause=0.5)  # Prefect's last line
        assert "Traceback" not in log_of(up, failed)
        follow(page, "Run retrain again")
        expect(page.get_by_role("textbox", name="config")).to_have_value(str(project.config))

        page.goto(f"{up.prefect}/v2/runs")
        for shown in ("my first try", "Waiting", "Promoted", "Failed"):
            expect(page.get_by_text(shown, exact=True)).to_have_count(1)
        expect(page.get_by_text("needs-attention", exact=True)).to_have_count(2)
        page.get_by_text("my first try").scroll_into_view_if_needed()
        browser.picture(page, "runs")


def test_a_version_is_approved_and_rolled_back_from_the_status_page(page, built, tmp_path):
    project = Project(tmp_path / "project")
    assert [add_version(built, tmp_path, number) for number in (1, 2)] == [1, 2]
    with open_model("ads") as model:
        assert model.settle(1, None, CHALLENGER, "it passed")

    def open_status(text):
        wait_for(lambda: page.goto(up.link("Status")) and text in page.locator("main").inner_text(), pause=1)

    with running_up(project) as up:
        assert up.output.partition("stops everything.")[2].split()[:2] == ["Status", f"{up.server}/"]
        browser.sign_in(page, up.link("Prefect"))
        wait_for(lambda: answers(up.link("Status")))
        open_status("Version 1 waits for approval")
        page.get_by_role("link", name="Approve it").click()  # no run has noted the deployments' ids yet
        expect(page.get_by_role("row").filter(has_text="ctrflow-")).to_have_count(1)
        expect(page.get_by_role("row").filter(has_text="ctrflow-promote")).to_be_visible()
        call(f"{up.deployment('promote')}/create_flow_run", {})
        wait_for(lambda: up.runs("promote", "COMPLETED"), pause=0.5)

        with open_model("ads") as model:
            assert model.settle(2, 1, CHALLENGER, "it passed too")
        open_status("Version 2 waits for approval")
        page.goto(approval := page.get_by_role("link", name="Approve it").get_attribute("href"))
        browser.submit(page, up.prefect, "Promoted")
        open_status("Version 2 is live")
        page.get_by_role("link", name="Roll back").click()
        browser.submit(page, up.prefect, "Rolled back")
        page.goto(approval)  # an old link must not bring the withdrawn version back
        browser.submit(page, up.prefect, "Failed")
        open_status("Version 1 is live")
        expect(page.get_by_text("Nothing needs attention")).to_be_visible()
        page.locator("#history").get_by_role("link", name="version 2").first.click()
        expect(page.get_by_text("rolled back").first).to_be_visible()
        assert page.url.startswith(up.mlflow)


def test_one_card_names_the_champion_and_its_history_outlasts_prefects_events(
    page, built, home, tmp_path, monkeypatch
):
    project = Project(tmp_path / "project")
    assert [add_version(built, tmp_path, number) for number in (1, 2)] == [1, 2]
    with open_model("ads") as model:
        model.promote(1)
        assert model.settle(2, 1, CHALLENGER, "it passed")
    monkeypatch.setenv("PREFECT_SERVER_SERVICES_DB_VACUUM_LOOP_SECONDS", "2")  # the default is an hour
    with running_up(project) as up, closing(sqlite3.connect(home / "prefect/prefect.db", timeout=60)) as db:

        def cards():
            found = call(f"{up.api}/artifacts/filter", {})[1]
            return sorted((card["key"], card["description"].rpartition(": ")[2]) for card in found)

        def moves_in_events():
            names = "'ctrflow.promotion', 'ctrflow.rollback'"
            return db.execute(f"SELECT count(*) FROM events WHERE event IN ({names})").fetchall()[0][0]

        assert cards() == [("champion-ads", "Version 1 is the champion now")]  # it moved before `up` started
        assert forks.ctrflow("promote", "ads").returncode == 0
        call(f"{up.deployment('rollback')}/create_flow_run", {})
        wait_for(lambda: up.runs("rollback", "COMPLETED"), pause=0.5)
        assert forks.ctrflow("promote", "ads", 2).returncode == 0
        assert cards() == [
            ("champion-ads", "Version 2 is the champion now"),
            ("rollback-ads", "rolled back to version 1"),
        ]

        wait_for(lambda: moves_in_events() == 3, pause=0.5)
        with db:
            for table in ("events", "event_resources"):
                db.execute(f"UPDATE {table} SET occurred = datetime(occurred, '-8 days')")
        wait_for(lambda: moves_in_events() == 0, pause=0.5)
        assert forks.ctrflow("deploy", project.config).returncode == 0  # which writes the card anew

        browser.sign_in(page, up.link("Prefect"))
        page.goto(f"{up.prefect}/v2/artifacts")
        expect(page.get_by_text("is the champion")).to_have_text("Version 2 is the champion now")
        page.get_by_role("link", name="champion-ads").click()
        page.locator("a[href*='/artifacts/artifact/']").click()
        expect(page.get_by_role("heading", name="ads: version 2 is the champion")).to_be_visible()
        history = [row.split("\t")[1:3] for row in page.locator("tbody tr").all_inner_texts()]
        assert history[:3] == [["forced", "2"], ["rolled back", "1"], ["approved", "2"]]
        browser.picture(page, "champion")
