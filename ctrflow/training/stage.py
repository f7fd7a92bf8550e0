"""The train stage, which turns encoded shards into a model's best weights."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from ctrflow.allocator import keeping_freed_memory
from ctrflow.config.model import ModelConfig
from ctrflow.config.train import PLACING_KEYS, TrainConfig
from ctrflow.errors import CtrflowError, InputError
from ctrflow.features.shards.files import count_rows
from ctrflow.records import with_defaults
from ctrflow.stages import run_stage
from ctrflow.training.checkpoints.migration import adopt_checkpoint
from ctrflow.training.custom.importing import custom_folder
from ctrflow.training.defaults import LARGE_DATA_ROWS, sized_like, sized_model
from ctrflow.training.distributed.job import Job
from ctrflow.training.distributed.launch import run_in_processes
from ctrflow.training.distributed.process_group import ALONE, ProcessGroup
from ctrflow.training.loading.sampling import sample_negatives
from ctrflow.training.loop.trainer import DivergedError, Trainer, Watch
from ctrflow.training.planner.choosing import make_plan
from ctrflow.training.planner.demand import measure_demand
from ctrflow.training.planner.hardware import pick_device
from ctrflow.training.planner.plan import Hardware, Plan
from ctrflow.training.report import WarmStart
from ctrflow.training.spec import TrainingSpec

log = logging.getLogger(__name__)

# With fewer rows of a batch each, threads mostly wait for one another, above all on a busy machine.
ROWS_PER_THREAD = 256


def train_model(
    shards: Path,
    model: ModelConfig,
    config: TrainConfig,
    start: WarmStart | None = None,
    watch: Watch | None = None,
) -> Path:
    """Train a model, or reuse an equal training, and return the stage's folder.

    The folder holds the weights that did best on the validation rows, the optimisers' state and a
    `TrainingReport`. `shards` is the features stage's folder. For a retrain, `start` is the earlier model
    whose features those shards continue. `watch` is called after each validation.
    """
    written, model = model, _sized(model, shards, start)

    def build(folder: Path) -> None:
        sampled = _sampled(shards, config)
        checkpoints = folder.with_suffix(".checkpoint")  # outside `folder`, which a new attempt empties
        adopt_checkpoint(checkpoints, shards, written, model, config)
        with explaining_memory():
            demand = measure_demand(TrainingSpec.of(shards, sampled, model, config, start), config)
            plan = make_plan(demand, config)
            if plan.placement != "device" or plan.hardware.gpus:
                log.info("%-9s %s: %s", "placement", plan.placement, plan.reason)
            job = Job(
                shards=shards,
                sampled=sampled,
                model=model,
                config=config,
                start=start,
                plan=plan,
                folder=folder,
                checkpoints=checkpoints,
                custom_folder=custom_folder() if model.is_custom else None,
            )
            try:
                if plan.placement == "sharded":
                    run_in_processes(job, watch)
                else:
                    run_job(job, pick_device(config), watch)
            except DivergedError:
                shutil.rmtree(job.checkpoints, ignore_errors=True)  # a resumed run would diverge again
                raise

    settings = with_defaults(config, "checkpoint_every", *PLACING_KEYS)
    weights = run_stage("train", [shards, model.type, model.read_options(), model.resolved, settings], build)
    shutil.rmtree(weights.with_name(f".{weights.name}.checkpoint"), ignore_errors=True)
    return weights


def plan_training(
    shards: Path, model: ModelConfig, config: TrainConfig, hardware: Hardware, start: WarmStart | None = None
) -> Plan:
    """The plan that `train_model` would follow on this hardware. No table is allocated."""
    with explaining_memory():
        outline = TrainingSpec.of(
            shards, _sampled(shards, config), _sized(model, shards, start), config, start
        )
    return make_plan(measure_demand(outline, config), config, hardware)


def run_job(job: Job, device: torch.device, watch: Watch | None, group: ProcessGroup = ALONE) -> None:
    """Run this process's part of a training, which is all of it unless `group` has several processes."""
    threads = torch.get_num_threads()
    rows = job.plan.batch_size // group.count
    torch.manual_seed(job.config.seed)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    trainer = Trainer(job.shards, job.sampled, job.model, job.config, device, job.start, job.plan, group)
    try:
        if not job.plan.pools:  # passes over whole host tables need all the threads
            torch.set_num_threads(max(1, min(threads, rows // ROWS_PER_THREAD)))
        with keeping_freed_memory() if device.type == "cpu" else nullcontext():
            trainer.fit(job.folder, job.checkpoints, watch)
    finally:
        torch.set_num_threads(threads)


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn torch's out-of-memory errors in the block into errors that say which settings to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise CtrflowError(
            "The GPU ran out of memory beside the tables. Lower train.batch_size or the model's size, or set "
            f"train.placement: host with a low train.gpu_percent. {str(error).partition(' Including')[0]}"
        ) from error
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):  # torch has no error class for a CPU's memory
            raise
        raise InputError(
            "The model does not fit in the host's memory. Lower train.batch_size, or the widths of "
            f"its layers, such as model.hidden. {str(error).rpartition('memory: ')[2].capitalize()}"
        ) from error


def _sized(model: ModelConfig, shards: Path, start: WarmStart | None) -> ModelConfig:
    if start:
        return sized_like(model, start.report.model)
    return sized_model(model, count_rows(shards, "train") >= LARGE_DATA_ROWS)


def _sampled(shards: Path, config: TrainConfig) -> Path:
    """The folder of the training shards, after any down-sampling of negatives."""
    return sample_negatives(shards, config.negative_rate, config.seed) if config.negative_rate < 1 else shards
