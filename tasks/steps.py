"""The steps from raw logs to an evaluated bundle, in order. They need neither Prefect nor the registry.

The flows run them as Prefect tasks, and `ctrflow.fit` calls them directly. Most steps return a stage's
folder, which later steps take: `rows` is the split, `shards` holds the encoded rows, and `weights` holds the
trained model. In a retrain, `parent` is the version that is continued.
"""

from functools import partial
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import feature_columns, run_columns
from ctrflow.evaluation.reports.plots import LearningCurves
from ctrflow.evaluation.stage import evaluate_bundle
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.preloading import preload
from ctrflow.export.stage import export_bundle
from ctrflow.features.live.stage import replay_log
from ctrflow.features.stage import encode_data
from ctrflow.training.checkpoints.handover import Parent
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import train_model


def find_data(config: Config, base: Path) -> Source:
    """Finds the config's log files and side tables. `base` is the config's folder."""
    return Source.open(config.data, base)


def split(config: Config, source: Source) -> Path:
    """Reads, checks and joins the rows, and splits them into train, validation and test rows."""
    return split_data(source, run_columns(config), meanwhile=partial(preload, config.train))


def replay(config: Config, rows: Path, parent: Parent | None) -> Path:
    """Gives each row its live features, if the config has any. A retrain goes on from the parent's state."""
    return replay_log(rows, config, parent.live_state if parent else None)


def profile(rows: Path) -> Path:
    """Describes and plots each column of the train and test rows."""
    return profile_data(rows)


def preprocess(config: Config, rows: Path, parent: Parent | None) -> Path:
    """Fits the features, or extends the parent's, and encodes the rows into shards."""
    return encode_data(
        rows,
        config.features,
        feature_columns(config.features, config.data),
        parent.features if parent else None,
        config.train.device,
    )


def train(config: Config, shards: Path, parent: Parent | None) -> Path:
    """Trains the model from scratch, or continues the parent for at most `retrain.epochs`."""
    if not parent:
        return train_model(shards, config.model, config.train)
    settings = config.train.model_copy(update={"epochs": min(config.retrain.epochs, config.train.epochs)})
    return train_model(shards, config.model, settings, parent.start)


def build_cache(config: Config, shards: Path, weights: Path) -> Path:
    """Fits the partial-sum caches of the multi-hot features, and times them."""
    return build_caches(config, shards, weights)


def export(
    config: Config,
    rows: Path,
    profile: Path,
    shards: Path,
    weights: Path,
    caches: Path,
    parent: Parent | None,
) -> Path:
    """Writes the bundle that is registered, judged and served."""
    return export_bundle(config, rows, profile, shards, weights, caches, parent.bundle if parent else None)


def evaluate(config: Config, bundle: Path, rows: Path, training: TrainingReport) -> Path:
    """Measures the bundle on the test rows, and draws its plots and the learning curves."""
    curves = LearningCurves(
        epochs=tuple(check.epoch for check in training.history),
        train_logloss=tuple(check.train_logloss for check in training.history),
        validation_logloss=tuple(check.metrics.logloss for check in training.history),
        validation_auc=tuple(check.metrics.auc for check in training.history),
        kept_epoch=training.best.epoch,
    )
    return evaluate_bundle(bundle, rows, config.evaluation, curves, config.train.device)
