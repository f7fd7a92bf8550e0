"""The train stage: shards in, the best weights out."""

import shutil
from pathlib import Path

import torch

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.errors import CtrflowError, InputError
from ctrflow.features.shards import count_rows, shard_paths
from ctrflow.stages import run_stage
from ctrflow.training.defaults import sized_model
from ctrflow.training.report import WarmStart
from ctrflow.training.sampling import sample_negatives
from ctrflow.training.trainer import DivergedError, Trainer, Watch

# With fewer rows each, threads mostly wait for one another, and on a busy machine many times longer.
ROWS_PER_THREAD = 256


def train_model(
    shards: Path,
    model: ModelConfig,
    config: TrainConfig,
    start: WarmStart | None = None,
    watch: Watch | None = None,
) -> Path:
    """A folder with the weights that did best on the validation rows, and a TrainingReport.

    `start` is the model whose features the shards go on from.
    """
    model = (
        start.report.model
        if start
        else sized_model(model, sum(map(count_rows, shard_paths(shards, "train"))))
    )

    def build(folder: Path) -> None:
        device, threads = pick_device(config), torch.get_num_threads()
        checkpoints = folder.with_suffix(".checkpoint")  # beside the draft, which a new attempt empties
        is_sampled = config.negative_rate < 1
        sampled = sample_negatives(shards, config.negative_rate, config.seed) if is_sampled else shards
        torch.manual_seed(config.seed)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        try:
            trainer = Trainer(shards, sampled, model, config, device, start)
            torch.set_num_threads(max(1, min(threads, trainer.recipe.batch_size // ROWS_PER_THREAD)))
            trainer.fit(folder, checkpoints, watch)
        except torch.OutOfMemoryError as error:
            raise CtrflowError(
                "The GPU ran out of memory beside the tables. Lower train.batch_size, or the model's "
                f"size. {str(error).partition(' Including')[0]}"
            ) from error
        except DivergedError:
            shutil.rmtree(checkpoints, ignore_errors=True)  # it would only diverge again
            raise
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):  # on a CPU, torch has no class for it
                raise
            raise InputError(
                "The model does not fit in the host's memory. Lower train.batch_size, or the widths of "
                f"its layers, such as model.hidden. {str(error).rpartition('memory: ')[2].capitalize()}"
            ) from error
        finally:
            torch.set_num_threads(threads)

    # How often it checkpoints does not change the model, and may be changed before resuming.
    weights = run_stage("train", [shards, model, config.model_dump(exclude={"checkpoint_every"})], build)
    shutil.rmtree(weights.with_name(f".{weights.name}.checkpoint"), ignore_errors=True)
    return weights


def pick_device(config: TrainConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("train.device is cuda, but torch sees no GPU. Set it to auto, or check the driver.")
    if config.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
