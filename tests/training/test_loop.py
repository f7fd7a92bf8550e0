import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import log_loss

from ctrflow import CtrflowError, InputError
from ctrflow.export.trained_network import TrainedNetwork
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import train_model
from tests.synthetic import WITHOUT_SEQUENCES, click_log, prepare


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """The training rows of `built` in number, and ten times its validation rows, for a steady AUC."""
    folder = tmp_path_factory.mktemp("judged")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        return prepare(
            folder, click_log(8000), data={"split": [0.4, 0.5, 0.1]}, features={"engine": "polars"}
        )


def train(built, model=None, **changes):
    config = built.config
    return train_model(
        built.shards, config.model.model_copy(update=model), config.train.model_copy(update=changes)
    )


@pytest.mark.parametrize("kind", WITHOUT_SEQUENCES)
def test_every_model_learns_from_its_tables(judged, kind):
    # The price alone gives an AUC of 0.67.
    assert TrainingReport.read(train(judged, {"type": kind}, epochs=8)).best.metrics.auc > 0.8


@pytest.mark.parametrize(
    ("model", "changes"), [({"linear": False}, {"embedding_optimizer": "sgd"}), ({}, {"precision": "bf16"})]
)
def test_other_optimizers_and_precisions_learn(judged, model, changes):
    assert TrainingReport.read(train(judged, model, epochs=8, **changes)).best.metrics.auc > 0.8


def test_training_stops_early_and_keeps_the_best_weights(built):
    weights = train(built, epochs=500, patience=3, calibrate=False)
    report = TrainingReport.read(weights)
    assert report.history[-4] == report.best
    network = TrainedNetwork(FittedFeatures.read(built.shards / STATE), weights)
    inputs, labels, _ = read_shard(shard_paths(built.shards, "validation")[0])
    assert log_loss(labels, network.score(inputs)) == pytest.approx(report.best.metrics.logloss, abs=1e-7)


def test_a_batch_larger_than_the_data(built):
    (only,) = TrainingReport.read(train(built, batch_size=10**6, epochs=3)).history
    assert (only.step, only.epoch) == (3, 3)


def test_one_seed_gives_one_model(built):
    again = train(built)
    assert again != built.weights
    assert (again / "table-0.npy").read_bytes() == (built.weights / "table-0.npy").read_bytes()


def test_divergence_is_an_error_and_leaves_no_model(built, home):
    with pytest.raises(CtrflowError, match="diverged"):
        train(built, embedding_learning_rate=1e30)
    assert list(home.rglob("*.npy")) == []


def test_the_device_is_picked_and_recorded(built):
    path = TrainingReport.read(train(built, device="auto")).path
    if torch.cuda.is_available():
        assert (path.device, path.embedding) == (torch.cuda.get_device_name(), "triton")
    else:
        assert str(path) == "CPU, Numba kernels, fp32"
        with pytest.raises(InputError, match="sees no GPU"):
            train(built, device="cuda")


def test_hundreds_of_columns_learn_from_the_first_steps(tmp_path):
    rng = np.random.default_rng(0)
    cells = rng.integers(10, size=(300, 3000))
    clicked = rng.logistic(size=3000) < 3 * (cells[0] % 2) - 2.5
    columns = {f"c{n}": column for n, column in enumerate(cells)}
    features = {"dense": [], "categorical": list(columns), "multi_hot": []}
    built = prepare(tmp_path, pa.table(columns | {"clicked": clicked}), features=features)
    first, *_ = TrainingReport.read(train(built, epochs=1)).history
    assert max(first.train_logloss, first.metrics.logloss) < 1.5  # at the usual rate, both are over 3
