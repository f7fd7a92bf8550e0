"""A new model is one class that finds its features by name, and one line in the table of models."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import ctrflow
from ctrflow.config.model import ARCHITECTURES, ModelOptions
from ctrflow.config.schema import Config
from ctrflow.models.base import Architecture
from ctrflow.models.batch import Fields, TableRequest
from ctrflow.models.layers import Dense, Heads, join
from tests.bundle.test_gpu import on_device
from tests.videos import SETTINGS, build_videos, video_log


class TwoTowerOptions(ModelOptions):
    width: int = 4


class TwoTower(Architecture):
    """The product of a user's embedding and the video's projected title."""

    Options = TwoTowerOptions

    def __init__(self, fields, options):
        super().__init__(fields)
        self.request_tables("towers", [TableRequest(fields.sparse.index("user"), options.width)])
        self.title = Dense(dict(fields.vectors)["title"], options.width)
        self.head = Heads(options.width + 1, fields.tasks)

    def forward(self, batch):
        match = (1 + batch.embedding("user", "towers")) * self.title(batch.vector("title"))
        return self.head(join(match, batch.number("seconds")[:, None]))


def test_each_name_gives_a_view_of_its_own_columns():
    class Spy(Architecture):
        def forward(self, batch):
            return batch

    model = Spy(Fields(("price", "age"), ("user", "item"), vectors=(("title", 2), ("image", 3))))
    model.request_tables("embeddings", [TableRequest(0, 2), TableRequest(1, 2)])
    model.request_tables("linear", [TableRequest(1, 1)])
    dense, pooled = torch.zeros(1, 7), torch.zeros(1, 5)
    batch = model.logits(dense, pooled)
    views = [batch.numbers, batch.number("age"), batch.vector("image")]
    views += [batch.embedding("item"), batch.embedding("item", "linear"), batch.group("embeddings")]
    dense += torch.arange(7)
    pooled += torch.arange(5)
    assert [view.flatten().tolist() for view in views] == [[0, 1], [1], [4, 5, 6], [2, 3], [4], [0, 1, 2, 3]]


def test_a_new_model_is_configured_trained_and_served(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "two_tower", f"{__name__}:TwoTower")
    with pytest.raises(ValueError, match=r"model\.width"):
        Config.model_validate(SETTINGS | {"model": {"type": "two_tower", "width": "wide"}})
    built, rows = (
        build_videos(tmp_path, video_log(), model={"type": "two_tower", "width": 6}),
        video_log(1000, seed=9),
    )
    scores = ctrflow.load(built.bundle).predict(rows)
    assert np.load(built.bundle / "table-0.npy").shape[1] == 6
    assert roc_auc_score(rows["clicked"], scores) > 0.75
    np.testing.assert_allclose(on_device(built.bundle).score_rows(rows)[:, 0], scores, atol=1e-5)
