"""Whether a config still describes a trained model, so that a retrain can go on from its weights.

The config is compared with the records in the model's bundle, value by value. So a config key that a later
release adds changes nothing while it has its default.
"""

from pathlib import Path

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.config.model import ModelConfig
from ctrflow.config.schema import Config
from ctrflow.data.values.columns import feature_columns, id_columns, label_columns, time_column
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.stages import digest
from ctrflow.training.defaults import sized_model


def joins_digest(config: Config) -> str:
    """The digest of which side tables give which columns.

    A bundle does not record it, so the handover does.
    """
    return digest([[join.key, join.take] for join in config.data.join])


def changed_parts(config: Config, bundle: Path, trained_joins: str) -> list[str]:
    """The names of the parts of a resolved config that no longer fit the bundle's weights.

    `trained_joins` is the `joins_digest` of the config that the bundle was trained with.
    """
    manifest, data = Manifest.read(bundle), config.data
    trained = manifest.data
    planned = unfitted(config.features, feature_columns(config.features, data), len(data.labels))
    labels = [task.label for task in trained.tasks]
    is_same = {
        "label or time": (labels, trained.time) == (label_columns(data), time_column(data)),
        "side tables": trained_joins == joins_digest(config),
        "features": FittedFeatures.read(bundle / STATE).design() == planned.design(),
        # An option's default can depend on the data's size, so the defaults of either size count as equal.
        "model": _layers(manifest.model)
        in [_layers(sized_model(config.model, large)) for large in (False, True)],
        "id": list(trained.id) == id_columns(data),
    }
    return [part for part, same in is_same.items() if not same]


def _layers(model: ModelConfig) -> object:
    """A value that is equal for configs with the same layers.

    It ignores a HugeCTR file's name and regulariser.
    """
    if model.resolved and (graph := model.resolved.graph):
        return {key: value for key, value in graph.items() if key not in ("l1", "l2")}
    return model.type, model.read_options().model_dump(), model.resolved
