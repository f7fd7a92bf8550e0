import fcntl
import json
import shutil
import sqlite3
import traceback
from contextlib import closing

import mlflow
import numpy as np
import pytest

import ctrflow
from ctrflow.bundle.format.manifest import checksums
from ctrflow.cli import commands
from ctrflow.errors import InputError, TransientError
from ctrflow.registry import client
from ctrflow.registry.client import MlflowClient
from ctrflow.registry.experiments import runs_page
from ctrflow.registry.lock import ModelLock
from ctrflow.registry.pruning import prune_versions
from ctrflow.registry.reference import locate
from ctrflow.registry.tracking import Point, RunLog, log_run, register
from ctrflow.registry.versions import CHALLENGER, CHAMPION, open_model
from ctrflow.stages import using_stages
from ctrflow.tasks.evaluation_log import key_part
from tests.registry.versions import HANDOVER, add_bundle, add_version, create_registry, mlflow_server
from tests.synthetic import build, click_log


@pytest.fixture
def model(built, tmp_path):
    assert [add_version(built, tmp_path, n) for n in (1, 2, 3, 2)] == [1, 2, 3, 2]
    with open_model("ads") as model:
        yield model


def crash(*arguments, **options):
    raise OSError("power cut")


def test_rollback_walks_back_through_the_champions(model):
    for version in (1, 3, 3, 2, 1):
        model.promote(version)
    assert model.earlier_champions() == [1, 3, 2]
    assert [model.rollback() for _ in range(3)] == [2, 3, 1]
    with pytest.raises(ctrflow.InputError, match="no earlier champion"):
        model.rollback()
    assert model.alias() == 1
    assert [version.withdrawn for version in model.versions()] == [False, True, True]


def move_in_the_ui(model, number):
    model._client.set_registered_model_alias("ads", CHAMPION, str(number))


def test_a_move_in_mlflows_ui_is_in_the_history(model):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHAMPION, "better")
    move_in_the_ui(model, 3)
    assert model.earlier_champions() == [1, 2]
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == []
    assert [model.rollback(), model.rollback()] == [2, 1]


def test_any_reader_records_a_move_so_that_the_next_one_does_not_hide_it(model):
    for number in (1, 2, 3):
        move_in_the_ui(model, number)
        assert locate("ads").version == number
    assert [version.withdrawn for version in model.versions()] == [False] * 3
    assert [model.rollback(), model.rollback()] == [2, 1]


def test_a_reader_does_not_wait_for_the_lock_to_record_a_move(model, monkeypatch):
    model.promote(1)
    ModelLock(model._client, "ads").acquire()
    move_in_the_ui(model, 2)
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited"))
    assert (locate("ads").version, model.earlier_champions()) == (2, [1])


def test_the_gate_does_not_undo_a_rollback_that_was_made_in_mlflows_ui(model):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHAMPION, "better")
    move_in_the_ui(model, 1)
    assert not model.settle(2, 1, CHAMPION, "the next retrain made it again")
    assert (model.alias(), model.version(2).reason) == (1, "replaced with version 1 outside ctrflow")


def test_a_challenger_that_is_made_the_champion_in_mlflows_ui_is_approved(model):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHALLENGER, "better")
    move_in_the_ui(model, 2)
    locate("ads")
    assert (model.alias(CHALLENGER), model.approvable(), model.version(1).withdrawn) == (None, [], False)


def test_a_note_is_kept_until_it_is_deleted(model):
    model.write_note("stuck", None)
    assert model.read_note("stuck") is None
    model.write_note("stuck", "3")
    assert model.read_note("stuck") == model.read().tags["mlflow.ctrflow.stuck"] == "3"
    model.write_note("stuck", None)
    assert model.read_note("stuck") is None


def test_rollback_skips_a_deleted_version(model):
    for version in (1, 2, 3):
        model.promote(version)
    model._client.delete_model_version("ads", "2")
    assert model.rollback() == 1


def test_a_tidy_up_in_mlflow_neither_fails_a_rollback_nor_undoes_it(model):
    model.promote(1)
    assert model.settle(2, 1, CHAMPION, "it passed")
    for number in (1, 2):
        model._client.delete_run(model.version(number).run_id)
    assert model.rollback() == 1
    model._client.delete_model_version("ads", "2")
    assert model.withdrawn_with_weights_of(3) == 2
    assert not model.settle(3, 1, CHAMPION, "it has the weights of version 2")


@pytest.mark.parametrize("undo", [lambda model: model.rollback(), lambda model: model.promote(1)])
def test_the_champions_weights_are_refreshed_though_a_twin_was_withdrawn(model, undo):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHAMPION, "another cache")
    undo(model)
    undone = model.version(2).reason
    assert "version 2, which was withdrawn" in model.replace_champion(1, 2, "the same cache again")
    assert (model.alias(), model.version(2).reason) == (1, undone)
    assert model.replace_champion(1, 3, "a cache from newer traffic") is None
    assert (model.alias(), model.version(2).withdrawn) == (3, True)


def test_after_a_refresh_is_undone_a_rollback_goes_to_the_model_before_both(model, every_operator):
    other_model = add_bundle(every_operator.bundle)
    assert model.settle(other_model, None, CHAMPION, "first") and model.settle(
        1, other_model, CHAMPION, "better"
    )
    assert model.replace_champion(1, 2, "fewer reads") is None
    model.promote(1)
    assert model.rollback() == other_model
    assert model.why_barred(3)


def test_a_refresh_does_not_undo_a_rollback_and_its_version_says_so(model):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHAMPION, "better")
    model.rollback()
    refusal = model.replace_champion(2, 3, "fewer reads")
    assert refusal.startswith("version 2 stopped being the champion")
    assert (model.alias(), model.version(3).reason, model.awaiting_verdict(0)) == (1, refusal, [])


def test_a_retrain_continues_the_champion_though_a_twin_was_withdrawn(model, built, every_operator):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHAMPION, "another cache")
    child = add_bundle(every_operator.bundle, parent=built.bundle)
    model.rollback()
    assert model.settle(child, 1, CHAMPION, "better")
    model.rollback()
    assert not model.settle(child, 1, CHAMPION, "the next retrain made it again")


def test_a_rollback_that_crashed_still_bars_the_weights_until_a_person_decides(
    model, built, every_operator, monkeypatch
):
    assert model.settle(1, None, CHAMPION, "first") and model.settle(2, 1, CHAMPION, "better")
    child = add_bundle(every_operator.bundle, parent=built.bundle)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power cut"):
        patch.setattr(MlflowClient, "set_registered_model_alias", crash)
        model.rollback()
    assert not model.settle(child, 2, CHAMPION, "better")
    assert "to keep it, run `ctrflow promote ads 2`" in model.replace_champion(2, 3, "fewer reads")
    model.promote(2)
    assert model.replace_champion(2, 3, "fewer reads") is None


def test_a_challenger_that_lost_its_place_is_no_longer_approvable(model):
    assert model.settle(1, None, CHALLENGER, "it passed") and model.settle(2, None, CHALLENGER, "so did this")
    model.promote(2)
    model.promote(1)
    assert (model.version(1).reason, model.version(2).withdrawn) == ("promoted by hand", True)


def test_approval_withdraws_nothing_but_going_past_the_gate_does(model):
    model.promote(1)
    assert model.settle(2, 1, CHALLENGER, "it passed", decay=0.001)
    assert (model.alias(), model.alias(CHALLENGER), model.version(2).approvable) == (1, 2, True)
    model.promote(2)
    assert (model.alias(), model.alias(CHALLENGER), model.version(2).decay) == (2, None, 0.001)
    assert not any(version.withdrawn or version.approvable for version in model.versions())

    model.make_challenger(3)
    model.promote(3)
    assert [version.withdrawn for version in model.versions()] == [False, True, False]
    assert [model.rollback(), model.rollback()] == [2, 1]


def test_a_verdict_that_is_out_of_date_changes_nothing(model):
    assert model.settle(1, None, CHAMPION, "first")
    assert not model.settle(2, None, CHAMPION, "also first")
    assert (model.alias(), model.version(2).reason) == (1, None)
    assert model.settle(2, 1, CHALLENGER, "it passed")
    assert model.settle(2, 1, None, "on newer rows, it did not")
    assert (model.alias(CHALLENGER), model.version(2).approvable) == (None, False)


def test_the_commands_set_show_and_withdraw_a_challenger(model, capsys):
    commands.promote("ads", 1, challenger=False)
    commands.promote("ads", 2, challenger=True)
    commands.status("ads", as_json=False)
    commands.status("ads", as_json=True)
    *text, listed = capsys.readouterr().out.splitlines()
    assert "ads: the champion is version 1; the challenger is version 2" in text
    assert [line[:3] for line in text[: text.index("")][-3:]] == ["* 1", "+ 2", "  3"]
    assert json.loads(listed)["challenger"] == 2

    model.withdraw_challenger(3, "a late word on an earlier challenger")
    assert (model.alias(CHALLENGER), model.version(3).withdrawn) == (2, False)
    commands.rollback("ads", challenger=True)
    assert (model.alias(), model.alias(CHALLENGER), model.version(2).withdrawn) == (1, None, True)
    assert not model.settle(2, 1, CHAMPION, "judged before it was withdrawn")
    with pytest.raises(ctrflow.InputError, match="no challenger to withdraw"):
        commands.rollback("ads", challenger=True)
    with pytest.raises(ctrflow.InputError, match="cannot be the challenger"):
        commands.promote("ads", 1, challenger=True)


@pytest.mark.parametrize("write", ["ctrflow.history", "ctrflow.withdrawn.2", "the alias"])
def test_a_crash_while_moving_the_alias_changes_neither_champion_nor_history(model, monkeypatch, write):
    model.promote(1)
    model.promote(2)
    set_tag = MlflowClient.set_registered_model_tag
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "set_registered_model_alias", crash)
        patch.setattr(
            MlflowClient,
            "set_registered_model_tag",
            lambda client, name, key, value: crash() if key == write else set_tag(client, name, key, value),
        )
        for move in (lambda: model.promote(3), model.rollback):
            with pytest.raises(OSError, match="power cut"):
                move()
    assert model.alias() == 2
    assert (model.version(1).withdrawn, model.version(3).reason) == (True, None)
    assert model.rollback() == 1


def test_a_crash_while_uploading_registers_nothing(model, built, tmp_path, monkeypatch):
    monkeypatch.setattr(MlflowClient, "log_artifacts", crash)
    with pytest.raises(OSError, match="power cut"):
        add_version(built, tmp_path, 4)
    assert len(model.versions()) == 3
    assert model._client.search_runs(["1"], "params.n = '4'")[0].info.status == "FAILED"


def test_a_version_shares_no_bundle_file_with_its_source_and_outlives_the_handovers(built, tmp_path):
    create_registry()
    handover = shutil.copytree(HANDOVER.parent, tmp_path / "handover")
    version = register("ads", built.bundle, RunLog({}, {}, [], {}, {}), 0.7, 0.5, handover)
    with open_model("ads") as model:
        assert checksums(model.bundle(version)) == checksums(built.bundle)
        assert {file.stat().st_nlink for file in model.bundle(version).rglob("*.*")} == {1}
        assert (model.handover(version) / HANDOVER.name).samefile(handover / HANDOVER.name)
        shutil.rmtree(handover)
        assert checksums(model.handover(version)) == checksums(HANDOVER.parent)


def test_a_damaged_or_unknown_version_is_not_promoted(model):
    model.promote(1)
    (model.bundle(2) / "table-0.npy").write_bytes(b"damaged")
    for version, message in [(2, "fails its checksum"), (9, "no version 9")]:
        with pytest.raises(ctrflow.InputError, match=message):
            model.promote(version)
    assert model.alias() == 1


def test_every_version_has_a_handover(model):
    assert (model.handover(1) / "handover.json").read_bytes() == HANDOVER.read_bytes()
    model._client.create_model_version("ads", "elsewhere")
    for fetch in (model.bundle, model.handover):
        with pytest.raises(ctrflow.InputError, match="Version 4 of ads was not made by ctrflow"):
            fetch(4)


def test_a_newer_format_is_neither_read_nor_written(model, built, tmp_path):
    model.promote(1)
    assert model.read().tags["ctrflow.format"] == "1"
    model._client.set_registered_model_tag("ads", "ctrflow.format", "2")
    for use in (lambda: locate("ads/1"), lambda: model.promote(2), lambda: add_version(built, tmp_path, 4)):
        with pytest.raises(ctrflow.InputError, match=r"ads has format 2, .* up to 1\. Upgrade ctrflow"):
            use()
    model._client.set_registered_model_tag("ads", "ctrflow.format", "new")
    with pytest.raises(ctrflow.InputError, match='is "new", which is no number'):
        locate("ads")
    model._client.delete_registered_model_tag("ads", "ctrflow.format")  # as if an administrator had made it
    assert (model.alias(), add_version(built, tmp_path, 4)) == (1, 4)
    assert model.read().tags["ctrflow.format"] == "1"


def test_every_page_is_read_once_while_versions_are_added(model, built, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PAGE", 2)
    assert [version.version for version in model.versions()] == model.twins(1) == [1, 2, 3]
    found = model._version_records()
    first = next(found)
    add_version(built, tmp_path, 4)
    assert [entry.version for entry in (first, *found)] == [1, 2, 3, 4]


def test_a_run_past_mlflows_limits_is_logged():
    create_registry()
    names = ["$5", "€5", "..", "a/../b", "a\n", "价格", "é" * 300, *map(str, range(1000))]  # over one batch
    points = [Point(f"slices/{key_part(name)}/{key_part(name)}/rows", 1) for name in names]
    long = RunLog({f"p{n}": "x" * 7000 for n in range(101)}, {"long": "x" * 9000}, points, {}, {})
    with client.connect() as mlflows:
        data = mlflows.get_run(log_run("ads", "long", long).run).data
    assert (len(data.metrics), len(data.params), len(data.tags["long"])) == (len(names), 101, 5000)


def test_references(model, tmp_path, monkeypatch):
    with pytest.raises(ctrflow.InputError, match='no version with the alias "champion"'):
        locate("ads")
    model.promote(2)
    model._client.set_registered_model_alias("ads", "shadow", "3")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ads").mkdir()  # a data folder of the same name does not hide the model
    names = ["ads", "ads@champion", "ads@shadow", "ads/1", "bundle-1"]
    assert [locate(name).version for name in names] == [2, 2, 3, 1, None]
    for name, message in [
        ("add", 'Did you mean "ads"'),
        ("ads/7", "no version 7"),
        ("./ads", "not a bundle"),
        ("ads/latest", "name/version"),
    ]:
        with pytest.raises(ctrflow.InputError, match=message):
            ctrflow.load(name)


def test_looking_for_a_model_creates_no_registry(home):
    with pytest.raises(ctrflow.InputError, match="has no registry"):
        ctrflow.load("ads")
    assert not home.exists()


def test_tables_of_an_earlier_mlflow_are_no_outage_to_wait_for(home, tmp_path, monkeypatch):
    create_registry()
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path))  # MLflow checks each address only once
    with closing(sqlite3.connect(shutil.copy(home / "mlflow.db", tmp_path))) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'earlier'")
    with pytest.raises(ctrflow.CtrflowError, match=f"db upgrade sqlite:///{tmp_path}/mlflow.db") as caught:
        ctrflow.load("ads")
    assert not isinstance(caught.value, TransientError)


@pytest.mark.slow
def test_a_tracking_server_is_honoured(built, tmp_path, home, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with mlflow_server(tmp_path) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address.replace("//", "//me:s3cret@"))
        assert [add_version(built, tmp_path, n) for n in (1, 2, 1)] == [1, 2, 1]
        with open_model("ads") as model:
            model.promote(1)
            model.promote(2)
            assert model.rollback() == model.alias() == 1
            assert [move.kind for move in model.moves()] == ["forced", "forced", "rolled back"]
            assert model._client.get_run(model.version(2).run_id).info.run_name == "version 2: rolled back"
            assert runs_page(["ads"]).endswith(
                "/1/runs?workflowType=machine_learning&viewStateShareKey=ctrflow"
            )
            monkeypatch.setattr(client, "PAGE", 1)
            assert [version.version for version in model.versions()] == model.twins(1) == [1, 2]
        rows = click_log(5)
        expected = ctrflow.load(built.bundle).predict(rows)
        np.testing.assert_array_equal(ctrflow.load("ads").predict(rows), expected)
        np.testing.assert_array_equal(
            mlflow.pyfunc.load_model("models:/ads@champion").predict(rows.to_pandas()), expected
        )
        check_that_downloads_are_bounded(built, tmp_path, home)
        check_that_a_failed_download_shows_no_password(built, tmp_path)
    assert not (home / "mlflow.db").exists()
    stored = [tmp_path / "server.db", *tmp_path.glob("store/**/*"), *home.rglob("*")]
    assert [path for path in stored if path.is_file() and b"s3cret" in path.read_bytes()] == []


def check_that_downloads_are_bounded(built, tmp_path, home):
    def count():
        return len(list(home.glob("downloads/[!.]*")))

    (home / "downloads" / ("0" * 64) / "bundle").mkdir(parents=True)  # as 0.1.0 named them
    with open_model("ads") as model, (model.bundle(1).parent / ".in-use").open("ab") as other_server:
        fcntl.flock(other_server, fcntl.LOCK_SH)
        with using_stages():  # a run may still need any of them
            folders = [model.bundle(add_version(built, tmp_path, number)) for number in range(2, 7)]
            assert count() == 7
        model.bundle(6)  # as a server does every second
        assert (count(), [folder.exists() for folder in folders]) == (4, [False, False, True, True, True])
        other_server.close()
        assert model.bundle(2).exists()
        assert count() == 3
        assert len(list(home.glob("downloads/.*"))) <= 3


def check_that_a_failed_download_shows_no_password(built, tmp_path):
    with open_model("ads") as model:
        run = model.version(number := add_version(built, tmp_path, 7)).run_id
        shutil.rmtree(next(tmp_path.glob(f"store/*/{run}")))
        with pytest.raises(ctrflow.CtrflowError, match="MLflow failed") as caught:
            model.bundle(number)
        assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("start", "through"), [(0, 799), (1_700_000_000, "2023-11-14T22:26:39Z")])
def test_status_says_what_a_version_was_trained_through(tmp_path, capsys, start, through):
    add_version(build(tmp_path, click_log(1000, start=start), data={"time": "time"}), tmp_path, 1)
    commands.status("ads", as_json=True)
    assert json.loads(capsys.readouterr().out)["versions"][0]["trained_through"] == through


def test_an_empty_registry_says_that_it_has_no_model():
    create_registry()
    with pytest.raises(InputError, match=r'There is no model "ads". No run has registered any model yet.'):
        locate("ads")
