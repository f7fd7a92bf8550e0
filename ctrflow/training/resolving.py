"""Resolving a config: filling in all that decides the model, from the data and the files that it names.

Stages are keyed by the resolved config, and never open those files. torch is imported only if it is needed.
"""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from ctrflow.config.data import HeldOut
from ctrflow.config.model import HUGECTR, Resolved
from ctrflow.config.schema import Config
from ctrflow.data.sources.merlin import with_schema_features
from ctrflow.data.sources.urls import is_url
from ctrflow.data.sources.vector_lengths import with_vector_lengths
from ctrflow.data.values.columns import feature_columns
from ctrflow.errors import InputError
from ctrflow.features.fitting.automatic import with_automatic_options
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.state import FittedFeatures
from ctrflow.hugectr.model_file.porting import with_model_file

log = logging.getLogger(__name__)


def resolve_config(config: Config, base: Path) -> Config:
    """Fill in what the config leaves to a Merlin schema, the data, a HugeCTR file or a custom model's code.

    `base` is the config's folder, from which relative paths start.
    """
    if config.model.resolved:
        raise InputError("model.resolved is filled in by ctrflow. Remove it from the config.")
    config = _with_rows_for_gate(with_vector_lengths(with_schema_features(config, base), base))
    config = config.model_copy(update={"features": config.features.with_paths(partial(_from_folder, base))})
    if config.model.type == HUGECTR:
        return _with_hugectr_file(config, base)
    if given := config.data.given:
        numbers = sorted((config.data.labels.index(a), config.data.labels.index(b)) for a, b in given.items())
        model = config.model.model_copy(update={"resolved": Resolved(given=tuple(numbers))})
        config = config.model_copy(update={"model": model})
    if config.model.is_custom:
        return _with_custom_model(config, base)
    return config.model_copy(update={"features": with_automatic_options(config.features)})


def _with_rows_for_gate(config: Config) -> Config:
    """The default split is sized for the gate's default thresholds. With others, each part is a tenth."""
    thresholds = {"margin", "min_rows", "min_clicks", "min_users"}
    if config.data.split or not config.promotion.model_dump(include=thresholds, exclude_defaults=True):
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"split": HeldOut()})})


def _from_folder(base: Path, path: str) -> str:
    return path if is_url(path) else str(base / Path(path).expanduser())


def _planned_features(config: Config) -> FittedFeatures:
    return unfitted(config.features, feature_columns(config.features, config.data), len(config.data.labels))


def _with_hugectr_file(config: Config, base: Path) -> Config:
    def has_gpu() -> bool:
        if config.train.device != "auto":
            return config.train.device == "cuda"
        import torch

        return torch.cuda.is_available()

    plan = _planned_features(config)
    path = base / Path(config.model.read_options().file).expanduser()
    config = with_model_file(config, path, plan.dense_width, [f.name for f in plan.sparse], has_gpu)
    for note in config.model.resolved.notes if config.model.resolved else ():
        log.warning("%s: %s", path.name, note)
    # HugeCTR does not average the weights, so averaging is on only if the user wrote the key.
    average = config.train.average and "average" in config.train.model_fields_set
    return config.model_copy(update={"train": config.train.model_copy(update={"average": average})})


def _with_custom_model(config: Config, base: Path) -> Config:
    from ctrflow.models.batch import Fields
    from ctrflow.training.custom.importing import import_custom
    from ctrflow.training.custom.model_checks import check_custom_model

    resolved = replace(config.model.resolved or Resolved(), code=import_custom(config.model.type, base))
    model = config.model.model_copy(update={"resolved": resolved})
    check_custom_model(Fields.of(_planned_features(config), len(config.data.labels)), model)
    return config.model_copy(update={"model": model})
