"""From a config as it was written to one that holds all that decides the model.

Stages are keyed by the result, and never open the files that it came from. torch is imported only if needed.
"""

import logging
from pathlib import Path

from ctrflow.config.model import HUGECTR, Resolved
from ctrflow.config.schema import Config
from ctrflow.data.sources.merlin import with_schema_features
from ctrflow.data.sources.vector_lengths import with_vector_lengths
from ctrflow.data.values.columns import feature_columns
from ctrflow.errors import InputError
from ctrflow.features.fitting.automatic import with_automatic_options
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.state import FittedFeatures
from ctrflow.hugectr.model_file.porting import with_model_file

log = logging.getLogger(__name__)


def resolve_config(config: Config, base: Path) -> Config:
    """`base` is the config's folder."""
    if config.model.resolved:
        raise InputError("model.resolved is filled in by ctrflow. Remove it from the config.")
    config = with_vector_lengths(with_schema_features(config, base), base)
    if config.model.type == HUGECTR:
        return _with_hugectr_file(config, base)
    if config.model.is_custom:
        return _with_own_module(config, base)
    return config.model_copy(update={"features": with_automatic_options(config.features)})


def _plan(config: Config) -> FittedFeatures:
    return unfitted(config.features, feature_columns(config.features, config.data))


def _with_hugectr_file(config: Config, base: Path) -> Config:
    def has_gpu() -> bool:
        if config.train.device != "auto":
            return config.train.device == "cuda"
        import torch

        return torch.cuda.is_available()

    plan, path = _plan(config), base / Path(config.model.read_options().file).expanduser()
    config = with_model_file(config, path, plan.dense_width, [f.name for f in plan.sparse], has_gpu)
    for note in config.model.resolved.notes if config.model.resolved else ():
        log.warning("%s: %s", path.name, note)
    # The file's solver has no average of the weights.
    average = config.train.average and "average" in config.train.model_fields_set
    return config.model_copy(update={"train": config.train.model_copy(update={"average": average})})


def _with_own_module(config: Config, base: Path) -> Config:
    from ctrflow.models.batch import Fields
    from ctrflow.training.custom.importing import import_custom
    from ctrflow.training.custom.model_checks import check_custom_model

    model = config.model.model_copy(
        update={"resolved": Resolved(code=import_custom(config.model.type, base))}
    )
    check_custom_model(Fields.of(_plan(config), len(config.data.labels)), model)
    return config.model_copy(update={"model": model})
