"""Retraining and monitoring a model whose clicks lie in files of their own."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import yaml

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.tasks import NO_LABEL
from ctrflow.evaluation.drift.window import from_data_files
from ctrflow.tasks import retraining
from ctrflow.tasks.pipelines import Pipeline
from tests.synthetic import click_log, hand_over, run_stages, settings

START = 1_700_000_000
LOG = click_log(3000, start=START).append_column("request", pa.array(np.arange(3000)))


def write_logs(folder, start, stop):
    (folder / "logs").mkdir(exist_ok=True)
    pyarrow.csv.write_csv(LOG[start:stop].drop_columns("clicked"), folder / f"logs/{start}.csv")


def write_clicks(folder, start, stop):
    (folder / "clicks").mkdir(exist_ok=True)
    rows = LOG[start:stop]
    clicks = rows.filter(rows["clicked"].to_numpy() == 1).select(["request", "time"])
    pyarrow.csv.write_csv(clicks, folder / f"clicks/{start}.csv")


def pipeline(folder, window="60s"):
    events = {"clicked": {"path": "clicks", "time": "time", "window": window}}
    data = {"path": "logs", "time": "time", "id": "request", "events": events}
    written = settings(data=data, train={"epochs": 1}, retrain={"settle": "0.001s"})
    (folder / "ads.yaml").write_text(yaml.safe_dump(written))
    return Pipeline.open(folder / "ads.yaml")


@pytest.fixture
def champion(tmp_path, monkeypatch):
    write_logs(tmp_path, 0, 2000)
    write_clicks(tmp_path, 0, 2000)
    built = run_stages(pipeline(tmp_path).config, tmp_path)
    champion = retraining.Champion(1, built.bundle, hand_over(built).folder)
    monkeypatch.setattr(retraining, "champion_of", lambda _: champion)
    monkeypatch.setattr(retraining, "_idle", lambda _name, reason, _files: reason)
    return built


@pytest.mark.slow
def test_a_retrain_and_the_monitor_wait_for_the_clicks(champion, tmp_path):
    def find(**changes):
        return retraining.find_new_data.fn(pipeline(tmp_path, **changes))

    assert find() == "no new data since the champion"
    write_logs(tmp_path, 2000, 3000)
    assert find().startswith("waiting for clicks")

    window = from_data_files(Bundle(champion.bundle), Source.open(champion.config.data, tmp_path), 1500)
    is_closed = LOG["time"].to_numpy() <= SplitSummary.read(champion.split).events["clicked"].closed_until
    expected = np.where(is_closed, LOG["clicked"], NO_LABEL)[1500:]
    np.testing.assert_array_equal(window.labels["clicked"], expected)

    write_clicks(tmp_path, 2000, 3000)
    assert SplitSummary.read(find().split).tested_until > START + 2900
    assert find().parent
    assert not find(window="90s").parent

    # Rows that the champion withheld need no new log file.
    (tmp_path / "logs/2000.csv").unlink()
    assert SplitSummary.read(find().split).tested_until == START + 1999
