"""What `progress` counts and says, and what each stage reports."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ctrflow import progress as module
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.evaluation.stage import evaluate_bundle
from ctrflow.progress import progress
from ctrflow.threads import in_threads
from ctrflow.training.stage import train_model
from tests.news import DAYS, build_news, replayed_scores
from tests.synthetic import hand_over
from tests.training.placed import twenty_steps, write_placed_shards
from tests.training.shards import configs, write_shards
from tests.works import counts, reported


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_the_time_left_follows_the_speed_and_a_new_total(clock):
    with reported() as works, progress("split: reading", None) as advance:
        [work], clock.seconds = works, 10
        advance(1000)
        assert (work.share, work.describe()) == (0, "1,000 rows, 00:10 so far")
        advance(1000, total=8000)
        assert (work.share, work.describe()) == (0.25, "2,000 of 8,000 rows, 00:30 left")
        advance(1_998_000)  # the estimate was too low
        assert (work.share, work.describe()) == (1, "2.00M rows, 00:10 so far")
    assert work.describe() == "2.00M rows, done in 00:10"


def test_the_rows_of_an_earlier_run_do_not_count_as_speed(clock):
    with reported() as works, progress("train", 1000, done=800, is_upper_bound=True) as advance:
        assert works[0].describe() == "800 of at most 1,000 rows, 00:00 so far"
        clock.seconds = 60
        advance(50)
        assert works[0].describe() == "850 of at most 1,000 rows, at most 03:00 left"
    assert works[0].share == 1


def test_work_that_fails_keeps_its_share(clock):
    with reported() as works, pytest.raises(KeyError), progress("tune", 4, unit="trials") as advance:
        advance(1)
        raise KeyError
    assert (works[0].share, works[0].describe()) == (0.25, "1 of 4 trials, stopped after 00:00")


def test_any_thread_may_advance():
    with reported() as works, progress("features", 5000) as advance:
        list(in_threads(advance, [1] * 5000))
    assert counts(works) == [("features", 5000, 5000)]


def test_a_display_does_not_wait_for_a_thread_that_was_interrupted_as_it_counted():
    work = module.Work("train", 10, "rows", 0, False)
    with ThreadPoolExecutor(1) as pool, work._lock:
        assert pool.submit(work.describe).result(timeout=30).startswith("0 of 10 rows")


def test_each_stage_reaches_its_total(tmp_path):
    with reported() as works:
        built = build_news(tmp_path, DAYS[0], train={"epochs": 1, "negative_rate": 0.5})
        evaluate_bundle(built.bundle, built.split)
        hand_over(built)
    rows, found = SplitSummary.read(built.split).rows, {title: rest for title, *rest in counts(works)}
    for step in ("sorting", "computing", "writing"):
        assert found[f"replay: {step}"] == [sum(rows.values())] * 2
    assert found["sample"] == found["handover"] == [rows["train"]] * 2
    assert found["scores"] == [rows["test"]] * 2
    for title in ("profile", "train", "cache", "export", "importance"):
        assert found[title][0] == found[title][1] > 0, title

    with reported() as works:
        replayed_scores(built.bundle, DAYS[1], tmp_path)
    assert counts(works)[0][:2] == ("replay: reading", len(DAYS[1]))
    assert counts(works)[-1] == ("scores", len(DAYS[1]), len(DAYS[1]))


def test_a_resumed_training_counts_on_from_its_checkpoint(tmp_path):
    shards, settings = (
        write_shards(tmp_path / "shards"),
        configs(checkpoint_every="0.000001s", validate_every=15),
    )

    def interrupt(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(shards, *settings, watch=interrupt)
    starts = []
    with reported() as works, module.listening(lambda work: starts.append(work.done)):
        train_model(shards, *settings)
    assert (starts, counts(works)) == ([1800], [("train", 3600, 3600)])


@pytest.mark.slow
def test_a_sharded_training_reports_in_the_process_that_started_it(tmp_path):
    with reported() as works:
        train_model(write_placed_shards(tmp_path / "shards"), *twenty_steps(placement="sharded", processes=2))
    rows = 268 + 8 * 23  # an epoch of 12 batches, and 8 more
    assert counts(works) == [("train", rows, rows)]
    assert works[0].has_succeeded
