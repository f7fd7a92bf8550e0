from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.evaluation.metrics.scoreboard import Metrics
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.training.defaults import choose_recipe, sized_model
from ctrflow.training.loop.trainer import Trainer
from ctrflow.training.loop.validation import LogitHistogram
from ctrflow.training.network import Network
from ctrflow.training.report import TrainingReport
from tests.training.shards import configs, train, write_shards


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def network_of(shards):
    return Network(FittedFeatures.read(shards / STATE), ModelConfig(), tasks=1)


@given(rows=st.integers(1, 10**10), batch_size=st.none() | st.integers(1, 10**6))
def test_the_recipe_is_sane_at_any_size(shards, rows, batch_size):
    recipe = choose_recipe(TrainConfig(batch_size=batch_size), network_of(shards), rows)
    epoch_steps = -(-rows // recipe.batch_size)
    kept = (1 - recipe.embedding_learning_rate * recipe.embedding_weight_decay) ** epoch_steps
    assert 0.3 < kept < 1
    assert recipe.warmup_steps < min(recipe.validate_every + 500, epoch_steps)
    assert recipe.validate_every <= max(epoch_steps, 25)


def test_what_the_user_wrote_wins(shards):
    written = {"warmup_steps": 0, "embedding_weight_decay": 0, "embedding_epsilon": 1e-9, "batch_size": 7}
    recipe = choose_recipe(TrainConfig(**written, average=False), network_of(shards), 10**6)
    assert {key: getattr(recipe, key) for key in written} == written
    assert recipe.average_every is None


def test_large_data_gets_a_deeper_model_unless_the_user_chose():
    assert sized_model(ModelConfig(), is_large=False).read_options() == ModelConfig().read_options()
    model = sized_model(ModelConfig(cross_layers=1), is_large=True).read_options()
    assert (model.hidden, model.cross_layers) == ((256, 128), 1)


@pytest.mark.parametrize(
    ("rows", "written", "expected"),
    [
        (499_999, {}, (2, 6, 0, 0)),
        (2_000_000, {}, (1, 2, 0.0003, 977)),
        (10**9, {"average": False}, (0.2, 3, 0.0003, 122_071)),
        (2_000_000, {"validate_every": 50}, (1, 6, 0, 0)),
        (2_000_000, {"decay": "cosine", "embedding_optimizer": "adam"}, (0.05, 6, 0, 0)),
        (2_000_000, {"patience": 9, "min_gain": 0, "embedding_learning_rate": 3}, (3, 9, 0, 0)),
    ],
)
def test_large_data_gets_a_lower_rate_and_stops_sooner(shards, rows, written, expected):
    recipe = choose_recipe(TrainConfig(**written), network_of(shards), rows)
    assert (recipe.embedding_learning_rate, recipe.patience, recipe.min_gain, recipe.min_steps) == expected


@pytest.mark.parametrize(("earlier_rate", "rate"), [(0.3, 0.3), (0.01, 0.2), (50, 2)])
def test_a_warm_start_on_few_rows_keeps_the_rate_of_all_its_rows(shards, earlier_rate, rate):
    earlier = SimpleNamespace(batch_size=8192, embedding_learning_rate=earlier_rate)
    assert choose_recipe(TrainConfig(), network_of(shards), 10_000, earlier).embedding_learning_rate == rate


def test_small_gains_keep_the_best_weights_but_end_the_training(shards, tmp_path, monkeypatch):
    aucs = iter([0.70, 0.706, 0.712, 0.718, 0.719, 0.9])  # the third is a gain on the first
    monkeypatch.setattr(LogitHistogram, "metrics", lambda _: Metrics(auc=next(aucs), logloss=1))
    settings = configs(
        patience=2, min_gain=0.01, validate_every=2, warmup_steps=0, epochs=99, max_steps=99, device="cpu"
    )
    Trainer(shards, shards, *settings, torch.device("cpu")).fit(tmp_path, tmp_path / "checkpoints")
    report = TrainingReport.read(tmp_path)
    assert (len(report.history), report.best.metrics.auc) == (5, 0.719)


def test_a_training_that_stalls_in_its_first_epoch_validates_its_last_step(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(LogitHistogram, "metrics", lambda _: Metrics(auc=0.7, logloss=1))
    monkeypatch.setattr("ctrflow.training.loop.trainer.STEPS_PER_CHECK", 4)
    trainer = Trainer(shards, shards, *configs(epochs=9, warmup_steps=0, device="cpu"), torch.device("cpu"))
    trainer.recipe = trainer.recipe._replace(validate_every=5, patience=2, min_steps=17)
    trainer.fit(tmp_path, tmp_path / "checkpoints")
    assert [validation.step for validation in trainer.progress.history] == [5, 10, 15, 20]
    assert trainer.progress.step == 20


def test_the_plan_counts_the_average(shards):
    plain, averaged = (
        Trainer(shards, shards, *configs(average=average, device="cpu"), torch.device("cpu"))
        for average in (False, True)
    )
    taken = sum(values.nbytes for name, values in averaged._average.weights.items() if name.endswith(".npy"))
    assert averaged.plan.processes[0].table_bytes - plain.plan.processes[0].table_bytes == taken > 0


def test_large_tables_are_not_averaged(tmp_path):
    network = network_of(write_shards(tmp_path / "s", table_rows=10**8))
    assert choose_recipe(TrainConfig(), network, 10**8).average_every is None


def test_the_average_is_kept_and_training_does_not_feel_it(shards, monkeypatch):
    monkeypatch.setattr("ctrflow.training.loop.averaging.SWAPPED_VALUES", 50)
    torch.manual_seed(0)
    plain = Trainer(shards, shards, *configs(average=False, device="cpu"), torch.device("cpu"))
    batches, mean = plain.loader.shuffled(0), 0
    for step in range(1, 7):
        plain.train_on(islice(batches, 1))
        mean += min(1, 3 / step) * (plain.network.weights()["table-0.npy"].values - mean)
    assert not torch.allclose(mean, plain.network.weights()["table-0.npy"].values, atol=1e-4)

    weights = train(shards, max_steps=6, validate_every=3, monitor="logloss", device="cpu")
    assert [v.step for v in TrainingReport.read(weights).history] == [3, 6]
    assert torch.allclose(torch.from_numpy(np.load(weights / "table-0.npy")), mean, atol=1e-6)


def test_the_monitor_picks_the_best_validation(shards):
    report = TrainingReport.read(train(shards, max_steps=2, validate_every=1))
    scored = [{"auc": 0.9, "logloss": 0.5}, {"auc": 0.8, "logloss": 0.4}]
    history = [
        v.model_copy(update={"metrics": v.metrics.model_copy(update=metrics)})
        for v, metrics in zip(report.history, scored, strict=True)
    ]
    assert report.model_copy(update={"history": history}).best.step == 1
    assert report.model_copy(update={"history": history, "monitor": "logloss"}).best.step == 2


def test_a_checkpoint_without_an_average_resumes_with_one(shards, tmp_path, monkeypatch, caplog):
    def fit(steps):
        settings = configs(device="cpu", max_steps=steps, checkpoint_every={"seconds": 1e-9})
        trainer = Trainer(shards, shards, *settings, torch.device("cpu"))
        trainer.fit(tmp_path, tmp_path / "checkpoints")
        return trainer

    with monkeypatch.context() as patch:
        patch.setattr("ctrflow.training.defaults.MAX_AVERAGED_VALUES", 0)
        fit(3)
    caplog.set_level("INFO")
    assert fit(6)._average
    assert "resumed at step" in caplog.text
