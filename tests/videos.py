"""A small log with three labels, and a side table that gives each video a vector.

A click follows the vector, so only a model that reads it can rank a video that it has never seen. A like is
known only after a click, and follows the user.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.config.schema import Config
from ctrflow.training.resolving import resolve_config
from tests.synthetic import run_stages

VIDEOS, LENGTH = 3000, 12
LABELS = ["clicked", "finished", "liked"]
OUTPUTS = ["score", *(f"score_{label}" for label in LABELS)]
SETTINGS = {
    "name": "ads",
    "data": {
        "path": "logs",
        "label": LABELS,
        "time": "time",
        "join": [{"path": "videos.parquet", "key": "video"}],
    },
    "features": {"dense": ["seconds"], "categorical": ["user"], "vectors": ["title"]},
    "model": {"hidden": [32], "embedding_dim": 8},
    "train": {"epochs": 5, "learning_rate": 0.005, "device": "cpu"},
}
_world = np.random.default_rng(7)
TITLES = (_world.normal(size=(VIDEOS, LENGTH)) + 2).astype(np.float32)
_APPEAL, _FONDNESS = (TITLES - 2) @ _world.normal(size=LENGTH) / 2, 2 * _world.normal(size=30)


def video_table(titles=TITLES):
    return pa.table({"video": np.arange(len(titles)), "title": list(titles)})


def video_log(rows=6000, seed=0, start=0):
    rng = np.random.default_rng(seed)
    video, user, seconds = (
        rng.integers(VIDEOS, size=rows),
        rng.integers(30, size=rows),
        rng.lognormal(3, 1, rows),
    )
    clicked = rng.logistic(size=rows) < _APPEAL[video]
    finished = rng.logistic(size=rows) < 2 * (3 - np.log(seconds)) + 3 * clicked - 2
    liked = pa.array(rng.logistic(size=rows) < _FONDNESS[user], mask=~clicked)
    columns = {"time": start + np.arange(rows), "video": video, "user": user, "seconds": seconds}
    return pa.table(columns | {"clicked": clicked, "finished": finished, "liked": liked})


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))


def write_project(folder, *logs, **changes):
    """Writes the logs and the side table, and returns the config's settings."""
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    pq.write_table(video_table(), folder / "videos.parquet")
    for day, log in enumerate(logs):
        pq.write_table(log, folder / "logs" / f"day-{day}.parquet")
    return SETTINGS | {key: SETTINGS.get(key, {}) | value for key, value in changes.items()}


def configured(folder, *logs, **changes):
    return resolve_config(Config.model_validate(write_project(folder, *logs, **changes)), folder)


def build_videos(folder, *logs, parent=None, **changes):
    return run_stages(configured(folder, *logs, **changes), folder, parent)
