"""What is known of a training before any table is allocated. The planner and the trainer both start here."""

from pathlib import Path
from typing import NamedTuple

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.features.fitting.pretrained import pretrained_path
from ctrflow.features.shards.files import count_rows, count_tasks, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.training.defaults import Recipe, choose_recipe
from ctrflow.training.network import Network
from ctrflow.training.report import WarmStart


class TrainingSpec(NamedTuple):
    """A training's features, shards and settings, and its network, which has no tables yet."""

    features: FittedFeatures
    paths: list[Path]  # the training shards
    network: Network
    recipe: Recipe
    pretrained: dict[int, Path]  # the vectors that tables start from, by the table's number

    @classmethod
    def of(
        cls, shards: Path, sampled: Path, model: ModelConfig, config: TrainConfig, start: WarmStart | None
    ) -> "TrainingSpec":
        """Build the network and choose the settings for the features stage's folder `shards`.

        The training rows are read from the folder `sampled`, which is `shards` unless negatives were
        down-sampled.
        """
        features = FittedFeatures.read(shards / STATE)
        network = Network(features, model, count_tasks(shards))
        pretrained = {
            table: path
            for lookup, table in zip(network.lookups, network.table_of, strict=True)
            if lookup.shared
            and (path := pretrained_path(shards, features.sparse[lookup.feature].coder)).exists()
        }
        if pretrained and config.embedding_weight_decay is None:  # decay would erase them within a few epochs
            config = config.model_copy(update={"embedding_weight_decay": 0.0})
        recipe = choose_recipe(config, network, count_rows(sampled, "train"), start.report if start else None)
        return cls(features, shard_paths(sampled, "train"), network, recipe, pretrained)
