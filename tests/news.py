"""A news log whose articles live for an hour, so that only live features can tell the good ones."""

import copy
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.bundle.replaying import replay_files
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.config.schema import Config
from ctrflow.data.sources.data_file import DataFile
from tests.synthetic import run_stages

START, SHOWN = 1_700_000_000, 4
SETTINGS = {
    "name": "news",
    "data": {"path": "logs", "label": "clicked", "time": "shown_at", "id": ["request", "article"]},
    "features": {
        "categorical": ["article", "device"],
        "times": {"shown_at": {"parts": ["hour"]}},
        "live": {
            "lag": "1min",
            "counters": [{"by": "article", "windows": ["20min", "all"]}, {"by": ["user", "topics"]}],
            "histories": {"read": {"of": "article", "by": "user", "where": "clicked", "last": 5}},
        },
        "multi_hot": ["topics"],
    },
    "model": {"hidden": [16], "embedding_dim": 4},
    "train": {"epochs": 3, "learning_rate": 0.01, "device": "cpu"},
    "evaluation": {"importance": False},
    "promotion": {"margin": "8%"},
    "retrain": {"settle": "0.01s"},
}


def news_log(requests, first):
    """A request comes every 20 seconds, and shows four of the six newest articles."""
    rng, quality = np.random.default_rng(first), np.random.default_rng(99).normal(scale=1.5, size=1000)
    request = np.arange(first, first + requests).repeat(SHOWN)
    article = request // 30 + rng.random((requests, 6)).argsort()[:, :SHOWN].ravel()
    return pa.table(
        {
            "request": request,
            "shown_at": START + 20 * request,
            "user": np.char.add("user", rng.integers(30, size=requests).astype(str)).repeat(SHOWN),
            "device": rng.choice(["phone", "desk"], requests).repeat(SHOWN),
            "article": article,
            "topics": np.array(["sport", "sport|local", "world"])[article % 3],
            "clicked": (rng.random(len(article)) < 1 / (1 + np.exp(1 - quality[article]))).astype(int),
        }
    )


DAYS = [news_log(1500, 0), news_log(600, 1500), news_log(600, 2100)]


def configure(folder, **changes):
    """Writes news.yaml with each named section updated, and returns the config."""
    written = copy.deepcopy(SETTINGS)
    for section, values in changes.items():
        written[section] = written.get(section, {}) | values
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "news.yaml").write_text(json.dumps(written))
    return Config.model_validate(written)


def write_day(folder, log, name=None):
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    pq.write_table(log, path := folder / "logs" / f"{name or log['shown_at'][0]}.parquet")
    return path


def build_news(folder, log, parent=None, **changes):
    write_day(folder, log)
    return run_stages(configure(folder, **changes), folder, parent)


def replayed_scores(bundle, log, folder):
    """The scores that `ctrflow predict --replay` gives."""
    pq.write_table(log, path := folder / "replayed.parquet")
    scored = replay_files(Bundle(bundle), [DataFile(str(path))], FileFormat())
    return np.concatenate([some.scores[:, 0] for some in scored])


def as_requests(log):
    return log.drop_columns([name for name in ("request", "clicked") if name in log.column_names]).to_pylist()
