"""A HugeCTR file with every layer, and a user's module, in the captured step."""

from itertools import islice
from pathlib import Path

import pytest
import torch

from ctrflow.config.schema import Config
from ctrflow.training.loop.trainer import Trainer
from ctrflow.training.planner.hardware import pick_device
from ctrflow.training.resolving import resolve_config
from tests.models.hugectr_files import every_layer, resolve
from tests.synthetic import settings
from tests.training.shards import write_shards

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXAMPLE = Path(__file__).parents[2] / "examples/own_model"


def ported(folder):
    return resolve(folder, every_layer(loss={"regularizer": "L2", "lambda": 0.01}))


def own(folder):
    model = {"type": "attention:FeatureAttention", "embedding_dim": 8}
    return resolve_config(Config.model_validate(settings() | {"model": model}), EXAMPLE)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("make", [ported, own])
def test_it_learns_and_its_graph_follows_its_eager_steps(tmp_path, make, precision):
    config, shards, losses = make(tmp_path), write_shards(tmp_path / "shards"), []
    for captured in (False, True):
        train = config.train.model_copy(
            update={"device": "cuda", "precision": precision, "cuda_graph": captured}
        )
        torch.manual_seed(0)
        trainer = Trainer(shards, shards, config.model, train, pick_device(train))
        trainer.train_on(islice(trainer.loader.shuffled(0), 100))
        trainer.validate()
        losses.append(trainer.progress.history[0].train_logloss)
        assert trainer.progress.history[0].metrics.auc > 0.72
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
