"""The history of moves, and what MLflow shows of it."""

import itertools
import random
import re
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import pytest

import ctrflow
from ctrflow.registry import moves, publishing
from ctrflow.registry.client import MlflowClient, MlflowException
from ctrflow.registry.descriptions import MAX_DESCRIPTION, merge
from ctrflow.registry.entries import WEIGHTS
from ctrflow.registry.moves import Move, stored_moves, tags_that_add
from ctrflow.registry.pruning import prune_versions
from ctrflow.registry.snapshot import take_snapshot
from ctrflow.registry.tracking import RunLog, log_run
from ctrflow.registry.versions import CHALLENGER, CHAMPION, open_model
from tests.registry.versions import add_version

NOTE = "mlflow.note.content"
WRITES = (
    "set_registered_model_tag",
    "delete_registered_model_tag",
    "set_registered_model_alias",
    "delete_registered_model_alias",
    "set_model_version_tag",
    "update_registered_model",
    "update_model_version",
    "log_batch",
)


class PowerCut(BaseException):
    pass


@pytest.fixture
def model(built, tmp_path):
    """Four versions with weights of their own, so that withdrawing one does not bar the others."""
    numbers = [add_version(built, tmp_path, number) for number in (1, 2, 3, 4)]
    with open_model("ads") as model:
        for number in numbers:
            model.set_version_tag(number, WEIGHTS, f"weights{number}")
        yield model


def reopen():
    """As the next command or a server's next poll does."""
    with open_model("ads"):
        pass


def told(model):
    return [(move.kind, move.version, move.replaced) for move in model.moves()]


def states(model):
    return [version.state for version in model.versions()]


def run_of(model, number):
    return model._client.get_run(model.version(number).run_id)


@contextmanager
def failing(error, is_due):
    """Raise in place of each write for whose arguments `is_due` holds. The lock's own writes go through."""

    def guard(write):
        def guarded(client, *arguments, **options):
            if "ctrflow.lock." not in str(arguments) and is_due(*arguments):
                raise error
            return write(client, *arguments, **options)

        return guarded

    with pytest.MonkeyPatch.context() as patch:
        for name in WRITES:
            patch.setattr(MlflowClient, name, guard(getattr(MlflowClient, name)))
        yield


def power_cut_after(writes):
    counter = itertools.count()
    return failing(PowerCut, lambda *_: next(counter) >= writes)


def test_approve_then_roll_back(model):
    start = datetime.now(UTC)
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHALLENGER, "lower log loss")
    assert (run_of(model, 2).data.tags["ctrflow.outcome"], states(model)[1]) == ("waiting", "waiting")
    assert "Version 2 is the challenger, and waits for approval." in model.read().description
    model.promote(2)
    model.rollback()

    *_, approval, rollback = found = model.moves()
    assert told(model) == [
        ("promoted", 1, None),
        ("made challenger", 2, None),
        ("approved", 2, 1),
        ("rolled back", 1, 2),
    ]
    assert [move.changes_champion for move in found] == [True, False, True, True]
    assert start < approval.time < rollback.time < datetime.now(UTC)
    assert (found[0].reason, approval.reason) == (
        "first",
        "approved by hand; it passed the gate: lower log loss",
    )
    first, second = model.versions()[:2]
    assert (first.state, first.gate_reason, first.live_since) == ("live", "first", rollback.time)
    assert (second.state, second.gate_reason, second.live_since) == (
        "rolled back",
        "lower log loss",
        approval.time,
    )
    assert second.reason == "rolled back to version 1"
    run = run_of(model, 2)
    assert (run.info.run_name, run.data.tags["ctrflow.outcome"]) == ("version 2: rolled back", "promoted")
    assert run.data.tags["ctrflow.went_live"] == approval.time.isoformat(timespec="seconds")
    assert "waiting" not in {*run.data.tags.values(), *model._entry(2).tags.values()}
    assert model.read().description.startswith(f"**Version 1 is live**, since {rollback.time:%F %T} UTC.")


def test_every_other_way_to_end_up(model):
    assert model.settle(1, None, None, "too few rows", is_inconclusive=True)
    assert model.settle(2, None, None, "no signal")
    assert model.settle(3, None, CHALLENGER, "good") and model.settle(4, None, CHALLENGER, "also good")
    assert states(model) == ["inconclusive", "rejected", "superseded", "waiting"]
    assert "Version 4 took its place as the challenger." in model._entry(3).description
    assert run_of(model, 3).data.tags["ctrflow.outcome"] == "superseded"
    model.withdraw_challenger(4, "its canary failed")
    model.make_challenger(2)
    assert model.replace_champion(1, 3, "no champion yet")
    model.promote(1)
    assert model.replace_champion(1, 3, "fewer reads") is None
    assert states(model) == ["replaced", "challenger", "live", "withdrawn"]
    assert told(model) == [
        ("made challenger", 3, None),
        ("made challenger", 4, 3),
        ("withdrawn", 4, None),
        ("made challenger", 2, None),
        ("forced", 1, None),
        ("refreshed", 3, 1),
    ]
    assert model.moves()[2].reason == "its canary failed"


def test_a_winner_is_approved_only_against_the_champion_that_it_beat(model):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHALLENGER, "lower log loss")
    model.mark_withdrawn(4)
    model.set_version_tag(2, "ctrflow.parent_weights", "weights4")
    assert not model.approve_winner(2, 1, "it continues withdrawn weights")
    model.lift_withdrawal(4)
    assert not model.approve_winner(2, 3, "against another champion")
    assert not model.approve_winner(3, 1, "it is not the challenger")
    assert (model.alias(), len(model.moves())) == (1, 2)
    assert model.approve_winner(2, 1, "it won the A/B test")
    assert (model.alias(), model.alias(CHALLENGER), model.version(1).withdrawn) == (2, None, False)
    assert told(model)[-1] == ("approved", 2, 1)
    assert model.moves()[-1].reason == "it won the A/B test; it passed the gate: lower log loss"
    model.make_challenger(3)
    assert not model.approve_winner(3, 2, "it never passed the gate")


def test_the_history_outlasts_its_versions(model):
    for number in (1, 2):
        model.promote(number)
    model.rollback()
    before = model.moves()
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == []  # they all await a verdict
    model.set_version_tag(2, "ctrflow.awaits_verdict", "0")
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == [2]
    assert model.moves() == take_snapshot("ads").moves() == before


@pytest.mark.parametrize(("is_noise", "most_pages"), [(False, 4), (True, 210)])
def test_the_history_is_bounded(is_noise, most_pages):
    draw, tags, added = random.Random(0), {}, []
    for number in range(1, 500):
        reason = (
            f"log loss {draw.random():.4f} against the champion's {draw.random():.4f} on "
            f"{draw.randrange(10**7):,} rows that neither has seen: at worst the difference is "
            f"{draw.random():.4f} (95% bound), within the margin of {draw.random():.3f}"
        )
        if is_noise:
            reason = "".join(chr(draw.randrange(0x10000, 0x10FFFF)) for _ in range(2000))
        added.append(Move.now("promoted", number, number - 1, reason))
        tags = {key: text for key, text in (tags | dict(tags_that_add(added[-1], tags))).items() if text}
        assert len(tags) <= most_pages and max(map(len, tags.values())) <= moves.MAX_PAGE
    kept = stored_moves(tags)
    assert 200 <= len(kept) < 400 and kept == added[-len(kept) :]


def test_a_version_stays_dated_once_the_history_has_dropped_its_move(model, monkeypatch):
    monkeypatch.setattr(moves, "KEPT_MOVES", 1)
    monkeypatch.setattr(moves, "MAX_PAGE", 1)
    model.promote(1)
    went_live = model.version(1).live_since
    model.make_challenger(2)
    assert told(model) == [("made challenger", 2, None)]
    assert model.version(1).live_since == went_live.replace(microsecond=0)


def test_a_damaged_page_is_passed_over(model):
    model.promote(1)
    model.set_tag(f"{moves.PAGE}1", "edited")
    model.promote(2)
    assert told(model) == [("forced", 2, 1)]


@pytest.mark.parametrize("refused", [moves.PAGE, moves.PENDING, "is live"])
def test_a_failure_to_record_a_move_neither_fails_nor_repeats_it(model, caplog, refused):
    for number in (1, 2, 3):
        model.promote(number)
    with failing(MlflowException("no room"), lambda *arguments: refused in str(arguments)):
        assert model.rollback() == 2
    assert "did not reach MLflow" in caplog.text
    assert told(model)[3:] == [("rolled back", 2, 3)]
    reopen()
    assert told(take_snapshot("ads"))[3:] == [("rolled back", 2, 3)]
    check_what_mlflow_shows(model)


@pytest.mark.slow
def test_a_crash_at_any_write_neither_loses_nor_invents_a_move(model):
    model.promote(1)
    crashes = {True: 0, False: 0}
    for writes in itertools.count():
        before, champion = told(model), model.alias()
        number = 3 - champion
        has_crashed = True
        with suppress(PowerCut), power_cut_after(writes):
            model.promote(number)
            has_crashed = False
        has_moved = model.alias() == number
        expected = before + [("forced", number, champion)] * has_moved
        assert told(model) == expected  # also for an account that may only read
        reopen()
        assert told(take_snapshot("ads")) == expected
        check_what_mlflow_shows(model)
        if not has_crashed:
            break
        crashes[has_moved] += 1
    assert min(crashes.values()) > 3


def check_what_mlflow_shows(model):
    record, champion, challenger = model.read(), model.alias(), model.alias(CHALLENGER)
    headline = f"**Version {champion} is live**, since" if champion else "**No version is live.**"
    assert record.description.startswith(headline) and record.description.count(" is live") == 1
    waiting = re.findall(r"(?m)^Version (\d+) .*waits for approval", record.description)
    assert list(map(int, waiting)) == [number for number in model.approvable() if number != champion]
    for version in model.versions():
        number, entry, run = version.version, model._entry(version.version), run_of(model, version.version)
        assert (version.state == "live") == (number == champion) == (" is live" in entry.description)
        if number != champion:
            assert (version.state == "waiting") == version.approvable
            assert (version.state == "challenger") == (number == challenger and not version.approvable)
        if number not in (champion, challenger) and not version.approvable:
            assert (version.state in ("rolled back", "withdrawn")) == version.withdrawn
        assert (run.data.tags.get("ctrflow.outcome") == "waiting") <= (version.state == "waiting")
        assert run.info.run_name == f"version {number}: {version.state}"
        assert run.data.tags[NOTE] == entry.description
        times = [move.time for move in model.moves() if move.changes_champion and move.version == number]
        assert version.live_since == max(times, default=None)
        went_live = version.live_since and version.live_since.isoformat(timespec="seconds")
        for tags in (entry.tags, run.data.tags):
            assert (tags["ctrflow.state"], tags.get("ctrflow.went_live")) == (version.state, went_live)
            assert tags.get("ctrflow.gate_reason") == version.gate_reason


def replay(found):
    """The champion and the challenger that follow from the moves alone."""
    champion = challenger = None
    for move in found:
        if move.changes_champion:
            assert move.replaced == champion != move.version
            champion = move.version
        elif move.kind == "withdrawn":
            assert move.version == challenger
            challenger = None
        else:
            challenger = move.version
    return champion, challenger


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_after_any_moves_and_crashes_everything_is_true(model, seed):
    draw, client, verdicts = random.Random(seed), model._client, {}

    def judge(number, alias):
        reason = f"verdict {step}"
        if number != model.alias():
            with suppress(PowerCut):
                model.settle(number, model.alias(), alias, reason)
            if model.version(number).gate_reason == reason:
                verdicts[number] = reason

    actions = [
        lambda n: judge(n, CHAMPION),
        lambda n: judge(n, CHALLENGER),
        lambda n: judge(n, CHALLENGER),
        lambda n: judge(n, None),
        model.promote,
        lambda n: model.rollback(),
        model.make_challenger,
        lambda n: model.approve_winner(model.alias(CHALLENGER) or n, model.alias() or n, "it won"),
        lambda n: model.withdraw_challenger(model.alias(CHALLENGER) or n, "its canary failed"),
        lambda n: model.alias() not in (None, n) and model.replace_champion(model.alias(), n, "fewer reads"),
        lambda n: client.set_registered_model_alias("ads", CHAMPION, str(n)),
        lambda n: n != model.alias() and client.set_registered_model_alias("ads", CHALLENGER, str(n)),
        lambda n: client.delete_registered_model_alias("ads", CHALLENGER),
    ]
    for step in range(40):  # noqa: B007 (`judge` reads it)
        before = model.moves()
        with suppress(PowerCut, ctrflow.InputError), power_cut_after(draw.choice([99, draw.randrange(16)])):
            draw.choice(actions)(draw.randint(1, 4))
        reopen()

        found, snapshot = model.moves(), take_snapshot("ads")
        assert found[: len(before)] == before and len(found) <= len(before) + 1
        champion, challenger = replay(found)
        assert champion == model.alias()
        if model.alias(CHALLENGER) != challenger:  # a promotion takes the alias without a move of its own
            last = max(i for i, move in enumerate(found) if not move.changes_champion)
            assert model.alias(CHALLENGER) is None and challenger in [m.version for m in found[last + 1 :]]
        assert {v.version: v.gate_reason for v in model.versions() if v.gate_reason} == verdicts
        assert (snapshot.moves(), snapshot.versions()) == (found, model.versions())
        check_what_mlflow_shows(model)
    assert len({move.kind for move in found}) >= 4


def test_what_a_user_wrote_in_mlflow_stays(model):
    client, run_id = model._client, model.version(1).run_id
    client.update_model_version("ads", "1", "Trained for the spring sale.")
    client.update_run(run_id, name="spring")
    client.set_tag(run_id, NOTE, "See the ticket.")
    model.promote(1)
    edited = model.read().description.replace("Recent moves", "Ask Ann first.\n\nRecent moves")
    client.update_registered_model(
        "ads", f"Owner: ads team\n\n{edited}\n\n    keep this indented".replace("\n", "\r\n")
    )
    model.promote(2)
    model.promote(3)

    ours, _, theirs = model.read().description.partition("-->\n\n")
    assert ours.startswith("**Version 3 is live**") and ours.count(" is live") == 1
    assert list(filter(None, theirs.splitlines())) == [
        "Owner: ads team",
        "Ask Ann first.",
        "    keep this indented",
    ]
    assert model._entry(1).description.endswith("-->\n\nTrained for the spring sale.")
    run = run_of(model, 1)
    assert run.info.run_name == "spring" and run.data.tags[NOTE].endswith("-->\n\nSee the ticket.")


def test_a_long_description_takes_room_from_ctrflows_text_only():
    lines = ["**Version 1 is live**.", *(f"- move {number}" * 30 for number in range(10))]
    text = merge(lines, "x" * 4000)
    assert text.startswith(lines[0]) and text.endswith("x" * 4000) and len(text) <= MAX_DESCRIPTION
    assert merge(lines, text) == text
    assert merge(lines, "x" * 4990) == "x" * 4990


def test_the_models_description_follows_an_alias_that_is_removed_in_mlflows_ui(model):
    model.promote(1)
    model._client.delete_registered_model_alias("ads", CHAMPION)
    reopen()
    check_what_mlflow_shows(model)


def test_many_versions_are_described_over_several_calls_and_the_one_that_moved_first(model, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_VERSIONS", 2)
    for number in (1, 2, 3, 4):
        model._client.delete_model_version_tag("ads", str(number), "ctrflow.state")
    model.promote(1)
    assert ["ctrflow.state" in entry.tags for entry in model.entries()] == [True, False, False, True]
    reopen()  # a reader, such as a rollback that is about to begin, does not wait for the others
    assert ["ctrflow.state" in entry.tags for entry in model.entries()] == [True, False, False, True]
    with model.lock():
        pass
    check_what_mlflow_shows(model)


def test_a_run_without_a_version_is_named_after_its_outcome(model):
    place = log_run("ads operations", "monitor", RunLog({}, {"ctrflow.outcome": "drift"}, [], {}, {}))
    assert model._client.get_run(place.run).info.run_name == "monitor: drift"
