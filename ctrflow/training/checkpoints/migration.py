"""Finding the checkpoint of a training that release 0.1.0 was interrupted in.

A checkpoint's folder is named after its stage's key, and 0.1.0 computed keys from every setting, where later
releases leave the defaults out. The files in the folder need no change.
"""

from pathlib import Path

import numpy as np

from ctrflow.bundle.format.manifest import checksums
from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.errors import InputError
from ctrflow.features.shards.files import read_labels, read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.stages import digest

# The parts of a key in 0.1.0, in their order.
_GENERATION, _PATIENCE = 1, 6
_MODEL_DEFAULTS = {
    "embedding_dim": 32, "hidden": [64], "dropout": 0.0, "cross_layers": 1, "cross_rank": 32,
    "structure": "stacked", "bottom": None, "linear": None, "pairs": None, "file": None, "inputs": {},
    "options": {},
}  # fmt: skip
_TRAIN_KEYS = (
    "epochs", "max_steps", "patience", "monitor", "validate_every", "batch_size", "optimizer",
    "learning_rate", "weight_decay", "embedding_optimizer", "embedding_learning_rate",
    "embedding_weight_decay", "betas", "epsilon", "embedding_epsilon", "clip_norm", "warmup_steps", "decay",
    "decay_start", "decay_steps", "decay_power", "decay_floor", "average", "negative_rate", "calibrate",
    "seed", "device", "precision", "loss_scale", "cuda_graph", "wire",
)  # fmt: skip


def adopt_checkpoint(
    target: Path, shards: Path, written: ModelConfig, sized: ModelConfig, config: TrainConfig
) -> None:
    """Rename 0.1.0's checkpoint of this training to `target`, if it left one.

    `written` is the config's model, and `sized` is that model with all its options. The checkpoint must come
    from the same settings, the same fitted features and the same labels in the same order.
    """
    stages = shards.parent
    settings = {key: getattr(config, key) for key in _TRAIN_KEYS} | {"patience": config.patience or _PATIENCE}
    if target.exists() or not any(stages.glob(".train-*.checkpoint")):
        return
    chosen = {key: value for key, value in sized.written.items() if key in (*written.written, "hidden")}
    options = _MODEL_DEFAULTS | written.written | chosen
    # With much data, 0.1.0 raised cross_layers in every kind of model.
    layers = (
        [sized.written["cross_layers"]] if "cross_layers" in sized.written else [options["cross_layers"], 2]
    )
    resolved = sized.resolved and {key: getattr(sized.resolved, key) for key in ("graph", "notes", "code")}
    models = [{"type": sized.type, **options, "cross_layers": n, "resolved": resolved} for n in layers]
    for earlier in stages.glob("features-*"):
        for model in models:
            found = stages / f".train-{digest([_GENERATION, earlier.name, model, settings])[:16]}.checkpoint"
            if found.exists() and _hold_the_same_rows(earlier, shards):
                found.rename(target)
                return


def _hold_the_same_rows(earlier: Path, shards: Path) -> bool:
    """Whether two features stages agree, apart from masked training cells and the scalers' last digits."""
    folders = earlier, shards
    try:
        designs = [FittedFeatures.read(folder / STATE).design() for folder in folders]
    except InputError:
        return False
    files = [checksums(folder / STATE) | {FittedFeatures.FILE: ""} for folder in folders]
    labels = [
        np.concatenate([read_labels(path) for part in PARTS[:2] for path in shard_paths(folder, part)])
        for folder in folders
    ]
    if not (designs[0] == designs[1] and files[0] == files[1] and np.array_equal(*labels)):
        return False
    then, now = (read_shard(shard_paths(folder, "validation")[0]).inputs for folder in folders)
    return np.array_equal(then.ids, now.ids) and np.allclose(then.dense, now.dense, atol=1e-5)
