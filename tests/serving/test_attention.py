"""What the status page lists as needing attention, and the arithmetic of its plots."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from ctrflow.registry.client import MAX_TAG
from ctrflow.registry.notes import LastRun, Streak
from ctrflow.registry.reference import Reference
from ctrflow.registry.versions import CHALLENGER, CHAMPION, open_model
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion
from ctrflow.serving.settings import ServerSettings
from ctrflow.serving.status import plots
from ctrflow.serving.status.attention import find_items
from ctrflow.serving.status.exchange import SPANS
from ctrflow.serving.status.facts import Facts, read_registry
from ctrflow.serving.status.links import Links
from ctrflow.serving.status.monitor_notes import AucPoint, LiveAuc, MonitorNote
from ctrflow.serving.status.page import render_page
from ctrflow.serving.status.plots import Plot, Series
from tests.registry.versions import add_version
from tests.serving.status_scene import RUN, ab_test, note_ab_test, note_run

LINKS = Links("ads", "http://prefect", "http://mlflow")


@pytest.fixture
def model(built, tmp_path):
    for number in (1, 2):
        add_version(built, tmp_path, number)
    with open_model("ads") as registered:
        registered.settle(1, None, CHAMPION, "it passed")
        yield registered


@pytest.fixture
def titles(model, built):
    """Returns the titles of what needs attention now. Each item must lead somewhere, and be on the page."""

    def look(**changes):
        serving = ModelSet(champion=ModelVersion(name="ads", version=str(model.alias()), folder=built.bundle))
        facts = Facts(
            now=datetime.now(UTC),
            name="ads",
            settings=ServerSettings(model="ads"),
            serving=serving,
            reference=Reference("ads", "champion", None),
            is_following=True,
            is_stale=False,
            registered=read_registry("ads", serving.champion),
            registry_error=None,
            last_hour=None,
            history_error=None,
        )
        items, page = (
            find_items(facts := replace(facts, **changes), LINKS),
            render_page(facts, LINKS, "1h", {}),
        )
        assert page.count('class="card item') == len(items)
        assert all(any(action.address for action in item.actions) for item in items)
        return [item.title for item in items]

    return look


def test_an_approval_waits_until_it_is_given(model, titles):
    assert titles() == []
    model.settle(2, 1, CHALLENGER, "it passed")
    assert titles() == ["Version 2 waits for approval"]
    assert titles(is_stale=True) == ["A version cannot be loaded", "Version 2 waits for approval"]
    model.promote(2)
    assert titles() == []


def test_a_server_that_does_not_find_its_version_is_never_green(titles):
    lost, staging = ["The server cannot follow the registry"], Reference("ads", "staging", None)
    assert titles(is_following=False) == titles(is_following=False, registered=None) == lost
    assert titles(is_following=False, serving=None, reference=staging) == lost
    assert titles(is_following=False, serving=None, registered=None) == ["There is no model to serve"]


def test_drift_a_held_version_and_stuck_retrains_end_with_a_new_champion(model, titles):
    model.settle(2, 1, None, "the click rate fell")
    note_run(model, "retrain", "rejected", version=2, is_held=True)
    Streak(champion=1, retrains=3, files="").write(model)
    MonitorNote(time=datetime.now(UTC), version=1, drift="the scores moved", link=RUN).write(model)
    assert titles() == [
        "Retraining is stuck",
        "Version 2 is held, since its data looks wrong",
        "The traffic has drifted",
    ]
    model.promote(2)
    assert titles() == []


def test_a_failure_counts_for_a_week_or_until_a_later_training_is_promoted(model, titles):
    note_run(model, "retrain", "failed", age=timedelta(hours=1))
    note_run(model, "monitor", "failed", age=timedelta(days=6))
    note_run(model, "tune", "failed", age=timedelta(days=8))
    assert titles() == ["The last retrain failed", "The last monitor failed"]
    note_run(model, "train", "promoted")
    assert titles() == ["The last monitor failed"]


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({"lift": 1.2}, "Version 2 won its A/B test"),
        ({"lift": 0.8}, "Version 2 lost its A/B test"),
        ({"users": 1000}, "The A/B test's split is off"),
        ({"lift": 1}, "Version 2 waits for approval"),
    ],
)
def test_an_ab_test_needs_attention_while_it_runs(model, titles, changes, title):
    model.settle(2, 1, CHALLENGER, "it passed")
    note_ab_test(model, ab_test(1, 2, **changes))
    assert titles() == [title]
    model.withdraw_challenger(2, "by hand")
    assert titles() == []


def test_a_damaged_note_counts_as_absent_and_any_reason_fits_a_tag(model, titles):
    model.write_note("ab_test", "{")
    note_run(model, "retrain", "failed", "\0" * 10_000)
    assert LastRun.read(model, "retrain").reason.endswith("…")
    assert titles() == ["The last retrain failed"]


def test_links_need_a_dashboard_and_hold_no_password(monkeypatch):
    monkeypatch.delenv("PREFECT_UI_URL", raising=False)
    assert Links.find("ads") == Links("ads", None, None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://name:secret@mlflow:5000")
    monkeypatch.setenv("PREFECT_UI_URL", "http://name:secret@prefect/")
    links = Links.find("ads")
    assert links.model(2).startswith("http://mlflow:5000/#/models/ads/versions/2")
    assert links.form("promote").startswith("http://prefect/v2/deployments?")


@pytest.mark.parametrize("minutes", [5, 60, 1440])
def test_the_live_auc_covers_a_month_within_one_tag(minutes):
    note, times = LiveAuc(), range(1_800_000_000, 1_800_000_000 + 40 * 86_400, 60 * minutes)
    for time in times:
        note = note.with_point(
            AucPoint(time, 1000 + (time - times[0]) // 86_400, 0.7123), 0.712345678, "a" * 16
        )
    assert len(note.model_dump_json()) < MAX_TAG
    assert note.points[-1].time == times[-1] and times[-1] - note.points[0].time > 29 * 86_400


@pytest.mark.parametrize("seed", range(40))
def test_a_plot_stays_in_its_frame_and_draws_values_where_its_axis_says(seed):
    rng, span, has_bars = np.random.default_rng(seed), list(SPANS.values())[seed % 4], seed % 3 == 0
    now, scale = rng.uniform(1.7e9, 1.9e9), 10.0 ** rng.integers(0 if has_bars else -6, 9)
    times = [
        int(now - rng.uniform(-0.1, 1.1) * span.seconds) // span.step * span.step for _ in range(seed + 2)
    ]
    times.append(int(now) // span.step * span.step)
    series = [Series("", "", {time: scale * rng.integers(0, 9) for time in times}) for _ in range(2)]
    plot = Plot("", series, span, now, repr, "", {}, has_bars, starts_at_zero=has_bars or seed % 2)
    (bottom, low), *_, (top, high) = ((label.at, float(label.text)) for label in plot.value_labels)
    assert (bottom, top) == (plots.BOTTOM, plots.TOP) and 2 <= len(plot.value_labels) <= 5
    if has_bars:
        for _, box in plot.bars():
            assert (
                plots.LEFT <= box.x <= plots.RIGHT - box.width
                and top - 2 <= box.y <= bottom - box.height + 0.2
            )
        return
    for shown in plot.shown:
        points = np.array(re.findall(r"([\d.]+) ([\d.-]+)", plot.line(shown)), float)
        read = low + (high - low) * (bottom - points[:, 1]) / (bottom - top)
        values = [value for _, value in sorted(shown.values.items())]
        np.testing.assert_allclose(read, values, atol=(high - low) / 1000)
        assert plots.LEFT < points[:, 0].min() <= points[:, 0].max() < plots.RIGHT
