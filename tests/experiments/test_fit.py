"""`ctrflow.fit` and `ctrflow fit`, and what their results do."""

import json
import logging
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import ctrflow
from ctrflow import InputError
from ctrflow.experiments.recipe import make_recipe
from ctrflow.experiments.saving import save_model
from tests.experiments.conftest import QUICK
from tests.manual import ROOT
from tests.synthetic import click_log


@pytest.mark.parametrize("name", ["full", "plain"])
def test_the_metrics_are_those_of_predicting_the_test_rows(in_shop, name):
    result = getattr(in_shop, name)
    rows = result.test_rows()
    assert isinstance(rows, pd.DataFrame if name == "plain" else pl.DataFrame)
    np.testing.assert_allclose(scores := result.predict(rows), result.test_scores(), atol=1e-6)
    assert result.metrics.auc == pytest.approx(roc_auc_score(rows["clicked"], scores), abs=1e-5)
    assert result.metrics.logloss == pytest.approx(log_loss(rows["clicked"], scores), abs=1e-5)
    assert result.metrics.auc > 0.6


def test_the_three_parts_are_the_log_in_order(shop):
    parts = pl.concat([shop.full.train_rows(), shop.full.validation_rows(), shop.full.test_rows()])
    log = shop.frame.with_columns(
        pl.col("timestamp").str.to_datetime(time_zone="UTC"),
        pl.when(pl.int_range(pl.len()) < 10_800).then(pl.col("position").cast(str)).otherwise(pl.lit("1")),
        pl.col("history").str.split("|"),
    )
    assert set(parts.columns) == set(log.columns) - {"bought"}
    assert parts.to_dicts() == log.select(parts.columns).to_dicts()
    assert {"feed age", "past_item"} < set(shop.full.test_rows(live=True).columns)


def test_the_saved_config_trains_the_same_model_anywhere_without_prefect_or_mlflow(shop, tmp_path, home):
    folder = shop.plain.save(tmp_path / "new" / "model")
    code = (
        "import sys, ctrflow.cli.main as m; m.main(); sys.exit(bool({'prefect', 'mlflow'} & {*sys.modules}))"
    )
    command = [sys.executable, "-c", code, "fit", folder / "config.yaml", "-o", "again", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed, rows = json.loads(done.stdout), shop.plain.test_rows()
    assert (printed["bundle"], list(printed["tasks"])) == (str(tmp_path / "again"), ["clicked", "bought"])
    for saved in (folder, printed["bundle"]):
        np.testing.assert_allclose(ctrflow.load(saved).predict(rows), shop.plain.predict(rows), atol=1e-4)
    assert {path.name for path in home.glob("[!.]*")} == {"stages"}


def test_scoring_rows_of_the_log_without_their_time_warns(shop, caplog):
    shop.full.predict(rows := shop.full.test_rows()[:5])
    assert caplog.text == ""
    shop.full.predict(rows.drop("timestamp"))
    assert "scored as of now" in caplog.text


def test_saving_never_overwrites(shop, tmp_path):
    folder = shop.full.save(tmp_path / "model")
    assert shop.full.save(folder) == folder  # as when a notebook's cell runs again
    with pytest.raises(InputError, match="is not an empty folder"):
        save_model(shop.full.folder, make_recipe(shop.full.config | {"retries": []}), folder)
    for taken in (folder, folder / "features", folder / "config.yaml"):
        with pytest.raises(InputError, match="is not an empty folder"):
            shop.plain.save(taken)
    assert ctrflow.load(folder).predict(shop.frame[:2]).tolist() == shop.full.predict(shop.frame[:2]).tolist()


def test_a_saved_config_has_no_secret(shop, tmp_path):
    config = shop.full.config | {"serving": {"store": "redis://:hunter2@store:6379"}}
    config["data"]["path"] = "https://me:hunter2@logs/a.csv?signature=hunter2"
    config["monitor"] = {"request_log": "/part?day=1/requests"}
    config["score"] = {
        "sql": {"url": (database := "postgresql://me@db/ads?sslmode=require"), "query": "select 1"}
    }
    text = (save_model(shop.full.folder, make_recipe(config), tmp_path / "m") / "config.yaml").read_text()
    assert ("hunter2" in text, "https://logs/a.csv" in text, database in text) == (False, True, True)
    assert "/part?day=1/requests" in text


def test_a_custom_models_code_is_saved_with_its_config(shop, tmp_path):
    base = shutil.copytree(ROOT / "examples/own_model", tmp_path / "example")
    recipe, trained = make_recipe(base / "ads.yaml"), (base / "attention.py").read_text()
    (base / "attention.py").write_text("# the next variant")
    assert (save_model(shop.full.folder, recipe, tmp_path / "saved") / "attention.py").read_text() == trained


def test_progress_is_shown_once_and_only_if_wanted(in_shop, capsys, caplog, monkeypatch):
    logger = logging.getLogger("ctrflow")
    monkeypatch.setattr(logger, "handlers", [])  # a command in an earlier test may have left its own
    monkeypatch.setattr(logger, "propagate", True)
    before = logger.level, logger.propagate, [*logger.handlers]
    again = ctrflow.fit(in_shop.plain.config)
    assert (again.folder, type(again.test_rows())) == (in_shop.plain.folder, pd.DataFrame)
    assert (capsys.readouterr().err.count("train     reused"), caplog.text) == (1, "")
    assert (logger.level, logger.propagate, logger.handlers) == before
    ctrflow.fit(in_shop.plain.config, progress=False)
    assert capsys.readouterr() == ("", "")


def test_jupyter_gets_the_metrics_and_plots_with_users_text_escaped():
    log = click_log(2000).rename_columns({"city": "<script>"})
    config = QUICK | {
        "data": {"label": "clicked"},
        "evaluation": {"slices": ["<script>"], "importance": False},
    }
    result = ctrflow.fit(config | {"features": {"dense": ["price"]}}, data=log, progress=False)
    page = result._repr_html_()
    assert f"AUC {result.metrics.auc:.4f}" in page and f"AUC {result.metrics.auc:.4f}" in repr(result)
    assert ("<script>" in page, "&lt;script&gt;" in page) == (False, True)
    assert page.count("data:image/png;base64,") >= 4

    shutil.rmtree(result.split.folder)  # as `ctrflow clean` does
    with pytest.raises(InputError, match="rows were deleted"):
        result.test_rows()
