"""Logs whose files hold many more rows than the recent events. Each row and click must still count once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from ctrflow.bundle.scoring import Bundle
from ctrflow.serving.live import fed_rows, files
from ctrflow.serving.live.checkpoints import Checkpoint, trim_log, write_checkpoint
from ctrflow.serving.live.store import open_store
from tests.news import DAYS, SETTINGS, build_news, configure, replayed_scores, write_day
from tests.serving.live.test_follower import post, scores
from tests.serving.live.test_ingest import clicks_of, ingest, with_click_times, write_csv

LOG = DAYS[1]
FEW_RECENT = {"live": SETTINGS["features"]["live"] | {"recent_events": len(LOG) // 8}}
SHUFFLED = LOG.take(np.random.default_rng(0).permutation(len(LOG)))


@pytest.fixture
def check(follow, tmp_path, monkeypatch):
    """A function that follows the store in small pages, and compares the scores with those of a replay."""
    monkeypatch.setattr(files, "ENTRY_ROWS", 100)
    monkeypatch.setattr("ctrflow.serving.live.embedded.PAGE_BYTES", 2000)

    def compare(built, log=LOG):
        bundle, _ = follow(built.bundle, open_store("news", None))
        bundle.live.state.tidy(wholly=True)
        assert bundle.live.state.horizon > 1000 * LOG["shown_at"][len(LOG) // 2].as_py()
        expected = replayed_scores(built.bundle, log, tmp_path)[-100:]
        np.testing.assert_allclose(scores(bundle, LOG[-100:]), expected, atol=1e-6)

    return compare


def without_clicks(log):
    return log.set_column(6, "clicked", pa.repeat(0, len(log)))


@pytest.mark.parametrize(
    ("ids", "posted"),
    [
        ([], LOG),
        ([], pa.concat_tables([LOG[:596], LOG[1196:]])),  # the feed was down for 50 whole minutes
        (["request", "article"], without_clicks(LOG)),
    ],
    ids=["whole", "outage", "no clicks yet"],
)
def test_rows_that_were_posted_and_then_come_in_a_file(ids, posted, check, follow, tmp_path):
    built = build_news(tmp_path, DAYS[0], data={"id": ids}, features=FEW_RECENT)
    bundle, follower = follow(built.bundle, open_store("news", None))
    post(follower.store, bundle, posted)
    follower.close()
    ingest(tmp_path, write_day(tmp_path, SHUFFLED))
    check(built)


@pytest.mark.parametrize("ids", [[], ["request", "article"]])
def test_files_that_are_merged_after_the_store_was_trimmed(ids, check, follow, tmp_path):
    built = build_news(tmp_path, DAYS[0], data={"id": ids}, features=FEW_RECENT)
    for start in (0, 800):
        assert ingest(tmp_path, write_day(tmp_path, LOG[start : start + 800])) == (1, 800, 0)
    bundle, follower = follow(built.bundle, store := open_store("news", None))
    follower.close()
    write_checkpoint(store, Checkpoint(bundle.live.state, store.marks().head))
    trim_log(store, store.marks().head)
    assert ingest(tmp_path, write_day(tmp_path, SHUFFLED, "merged")) == (1, len(LOG) - 1600, 0)
    check(built)


def test_a_file_that_is_written_again_with_late_clicks(check, tmp_path):
    built = build_news(tmp_path, DAYS[0], features=FEW_RECENT)
    half = pa.concat_tables([LOG[:600], without_clicks(LOG[600:])])
    late = pc.sum(LOG["clicked"][600:]).as_py()
    for log, fed in ((half, (len(LOG), 0)), (LOG, (0, late)), (SHUFFLED, (0, 0))):
        assert ingest(tmp_path, write_day(tmp_path, log, "today")) == (1, *fed)
    check(built)


def test_only_the_newest_days_of_fed_rows_are_remembered(store, tmp_path, monkeypatch):
    monkeypatch.setattr(fed_rows, "REMEMBERED_ROWS", 35)
    configure(tmp_path)
    log = LOG[:50].set_column(1, "shown_at", pa.array(1_700_000_000 + 86_400 * (np.arange(50) // 10)))
    assert ingest(tmp_path, write_day(tmp_path, log)) == (1, 50, 0)
    assert len(fed_rows.FedRows(store).read(range(20_000))) == 30
    assert ingest(tmp_path, write_day(tmp_path, log[::-1], "again")) == (1, 20, 0)


@pytest.mark.parametrize("first", ["rows", "clicks"])
def test_a_click_file_and_its_log_file(first, check, tmp_path):
    write_csv(tmp_path / "clicks" / "0.csv", clicks_of(DAYS[0]))
    events = {"clicked": {"path": "clicks", "time": "clicked_at", "window": "5min"}}
    features = {"live": FEW_RECENT["live"] | {"recent_events": 900 if first == "clicks" else 300}}
    built = build_news(tmp_path, DAYS[0].drop_columns("clicked"), data={"events": events}, features=features)
    for kind in ("rows", "clicks")[:: 1 if first == "rows" else -1]:
        if kind == "rows":
            write_day(tmp_path, LOG.drop_columns("clicked"))
        else:
            write_csv(tmp_path / "clicks" / "1.csv", clicks_of(SHUFFLED))
        ingest(tmp_path)
    post(open_store("news", None), Bundle(built.bundle), LOG[-4:].drop_columns("clicked"))
    check(built, with_click_times(LOG))
