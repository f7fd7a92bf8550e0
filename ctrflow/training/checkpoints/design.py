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

    A bundle does not record that, so a handover does.
    """
    return digest([[join.key, join.take] for join in config.data.join])


def changed_parts(config: Config, bundle: Path, trained_joins: str) -> list[str]:
    """The names of the parts of a resolved config that no longer fit the bundle's weights."""
    manifest, data = Manifest.read(bundle), config.data
    trained, planned = manifest.data, unfitted(config.features, feature_columns(config.features, data))
    labels = [task.label for task in trained.tasks]
    is_same = {
        "label or time": (labels, trained.time) == (label_columns(data), time_column(data)),
        "side tables": trained_joins == joins_digest(config),
        "features": FittedFeatures.read(bundle / STATE).design() == planned.design(),
        # An option that is not written has one default for little data, and may have another for much.
        "model": _layers(manifest.model)
        in [_layers(sized_model(config.model, large)) for large in (False, True)],
        "id": list(trained.id) == id_columns(data),
    }
    return [part for part, same in is_same.items() if not same]


def _layers(model: ModelConfig) -> object:
    """All that decides the model's layers. A HugeCTR file's name, notes and regulariser decide none."""
    if model.resolved and (graph := model.resolved.graph):
        return {key: value for key, value in graph.items() if key not in ("l1", "l2")}
    return model.type, model.read_options().model_dump(), model.resolved
