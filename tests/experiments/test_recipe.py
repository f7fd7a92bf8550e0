"""What `ctrflow.fit` makes of a config and of data, before it trains."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import FileFormat
from ctrflow.config.location import Location
from ctrflow.data.inference.draft import make_draft
from ctrflow.experiments.recipe import make_recipe
from ctrflow.stages import using_stages
from tests.shop import shop_log

LOG = shop_log(1, 2, 3)
LABEL = {"data": {"label": "clicked"}}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with using_stages():
        yield


def stored(recipe):
    return pq.read_table(recipe.config.data.path)


def test_every_kind_of_data_gets_the_roles_that_init_chooses():
    LOG.write_csv("log.csv")
    drafted = make_draft(Location(path="log.csv"), ["clicked"], None, FileFormat()).fields()
    assert drafted["features"]["live"]
    for data in (LOG, LOG.to_pandas(), LOG.to_arrow(), "log.csv", Path("log.csv"), "*.csv"):
        fields = make_recipe(LABEL, data).fields
        assert (fields["features"], fields["evaluation"]) == (drafted["features"], drafted["evaluation"])
        assert fields["data"]["time"] == "timestamp"


def test_the_users_keys_win_over_the_guesses_and_the_users_dict_is_not_changed():
    written = {
        "data": {"label": "clicked", "weight": "price"},
        "features": {"live": None, "crosses": [["user", "item"]]},
        "model": {"type": "deepfm"},
    }
    before, config = repr(written), make_recipe(written, LOG).config
    assert (config.model.type, config.features.live, len(config.features.crosses)) == ("deepfm", None, 1)
    assert ("price" in config.features.names, "user" in config.features.names) == (False, True)
    assert repr(written) == before


@pytest.mark.parametrize(("time", "is_live"), [("LATER", True), ("step", False), (None, False)])
def test_the_users_time_column_is_the_one_that_the_guesses_follow(time, is_live):
    log = LOG.with_columns(later=pl.col("timestamp"), step=pl.int_range(pl.len()) % 700)
    config = make_recipe({"data": {"label": "clicked", "time": time}}, log).config
    assert (config.data.time, bool(config.features.live)) == (time, is_live)
    assert ("step" in config.features.names) == (time != "step")


def test_a_guess_of_which_label_is_the_click_is_announced(caplog):
    log = LOG.with_columns(clicked=pl.col("clicked").replace_strict({0: "skip", 1: "open"}))
    assert make_recipe(LABEL, log).config.data.positive == ("open",)
    assert 'data.positive was set to "open"' in caplog.text


def test_written_roles_are_all_the_roles_and_may_come_from_numpy_or_pandas():
    features = {"categorical": LOG.to_pandas().columns[3:5]}
    recipe = make_recipe(LABEL | {"features": features, "train": {"epochs": np.int64(2)}}, LOG)
    assert recipe.fields["features"] == {"categorical": ["user", "item"]}
    assert type(recipe.fields["train"]["epochs"]) is int


def test_a_files_paths_start_from_its_folder_and_the_data_from_the_current_one():
    Path("configs").mkdir()
    Path("configs/ads.yaml").write_text("""
name: ads
data: {path: logs, separator: ";", label: y, join: [{sql: {url: "sqlite:///a.db", query: q}, key: path}]}
features: {categorical: {path: , item: {pretrained: {path: "s3://b/v.parquet", vector: v}}}}
monitor: {request_log: requests}
""")
    config, here = make_recipe("configs/ads.yaml").config, Path.cwd()
    assert (config.data.path, config.monitor.request_log) == (
        f"{here}/configs/logs",
        f"{here}/configs/requests",
    )
    assert config.data.join[0].sql.url == f"sqlite:///{here}/configs/a.db"
    assert config.features.categorical["item"].pretrained.path == "s3://b/v.parquet"
    data = make_recipe("configs/ads.yaml", "other.csv").config.data
    assert (data.path, data.separator) == (f"{here}/other.csv", ";")
    assert make_recipe("configs/ads.yaml", LOG).config.data.separator is None


def test_a_side_table_may_be_a_frame_and_equal_frames_are_stored_once():
    items = LOG.select("item", "category").unique(maintain_order=True)
    data = {"label": "clicked", "join": [{"path": items, "key": "item"}]}
    first, second = (
        make_recipe({"data": data, "features": {"categorical": ["category"]}}, LOG) for _ in "12"
    )
    assert pl.read_parquet(first.config.data.join[0].path).equals(items)
    assert first.fields == second.fields


def test_a_live_setting_changes_the_guessed_live_features():
    live = make_recipe(LABEL | {"features": {"live": {"lag": "1s"}}}, LOG).config.features.live
    assert (live.lag.seconds, len(live.counters) > 1) == (1, True)


def test_columns_of_objects_are_left_out_with_a_warning(caplog):
    frame = pd.DataFrame(
        {"band": pd.cut([1, 7, 11], [0, 5, 10]), "thing": object(), "empty": [{}] * 3, "user": 1}
    )
    recipe = make_recipe(LABEL | {"features": {"categorical": ["user"]}}, frame)
    assert stored(recipe).column_names == ["user"]
    assert 'column "band" is left out' in caplog.text


def test_a_pandas_frame_keeps_its_named_index_and_its_mixed_columns():
    columns = {
        "clicked": [0, 1, 0],
        "user": [7, "a", np.nan],
        5: [2**64, 2**53 + 1, 1],
        "bag": [[1, "b"], [], None],
    }
    frame = pd.DataFrame(columns, index=pd.Index([3, 1, 2], name="row"))
    assert stored(make_recipe(LABEL | {"features": {"categorical": ["user"]}}, frame)).to_pydict() == {
        "row": [3, 1, 2],
        "clicked": [0, 1, 0],
        "user": ["7", "a", None],
        "5": [str(2**64), str(2**53 + 1), "1"],
        "bag": [["1", "b"], [], None],
    }


@pytest.mark.parametrize(
    ("config", "data", "message"),
    [
        (LOG, None, "The config has the type DataFrame"),
        (LABEL, LOG.lazy(), "type LazyFrame.*not lazy"),
        (LABEL, ["a.csv", "b.csv"], "type list"),
        (LABEL, None, "say where the rows are"),
        ({}, LOG, 'The config: the key "data.label" is missing'),
        ({"data": {"label": "click"}}, LOG, 'has no column "click". Did you mean "clicked"'),
        ({"data": {"label": "clicked", "time": "timestmp"}}, LOG, 'Did you mean "timestamp"'),
        (LABEL | {"train": {"epoch": 2}}, LOG, 'The config: there is no key "train.epoch"'),
        (LABEL, LOG[:0], "has no rows"),
        ({"data": {"label": "clicked", "join": [{"path": LOG, "key": "item"}]}}, LOG, "List the columns"),
    ],
)
def test_bad_arguments_get_a_clear_error(config, data, message):
    with pytest.raises(InputError, match=message):
        make_recipe(config, data)
