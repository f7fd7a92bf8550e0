"""The work of `ctrflow plan`: running the stages up to the fitted features, and then the planner alone."""

from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.config.train import MAX_PROCESSES, TrainConfig
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import feature_columns, run_columns
from ctrflow.errors import InputError
from ctrflow.features.live.stage import replay_log
from ctrflow.features.stage import encode_data
from ctrflow.stages import using_stages
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.training.checkpoints.handover import Parent
from ctrflow.training.planner.choosing import with_processes
from ctrflow.training.planner.hardware import find_hardware
from ctrflow.training.planner.plan import Hardware, Plan
from ctrflow.training.stage import plan_training


def plan_config(
    path: Path,
    retrain: bool,
    gpus: int | None,
    gpu_memory: int | None,
    host_memory: int | None,
    machines: int | None,
    processes: int | None,
) -> Plan:
    """Plans the training of the config at `path`, or its next retrain. A later run reuses the stages.

    The other arguments describe the hardware, with memory in bytes for each GPU and for each machine.
    Hardware that is not given is taken from this machine.
    """
    pipeline = Pipeline.open(path)
    config = pipeline.config
    is_elsewhere = gpus or gpu_memory
    here = find_hardware(config.train.model_copy(update={"device": "auto"} if is_elsewhere else {}))
    if is_elsewhere and not (gpu_memory or here.gpus):
        raise InputError("This machine has no GPU to take the size from. Give --gpu-memory, such as 80.")
    if max(gpus or 1, processes or 1) > MAX_PROCESSES:
        raise InputError(f"A model trains in at most {MAX_PROCESSES:,} processes.")
    hardware = Hardware(
        gpus=gpus or here.gpus or bool(gpu_memory),
        gpu_bytes=gpu_memory or here.gpu_bytes,
        host_bytes=host_memory or here.host_bytes,
        machines=machines or 1,
        has_bf16=here.has_bf16,
    )
    if hardware.gpus % hardware.machines:
        raise InputError(f"--gpus counts those of all machines, so {hardware.gpus} cannot be on {machines}.")

    def train_of(config: Config) -> TrainConfig:
        return with_processes(config.train, processes, "--processes") if processes else config.train

    train_of(config)  # refuses a bad --processes before any data is read
    with using_stages():
        rows, parent = _new_data(pipeline) if retrain else (_all_rows(pipeline), None)
        rows = replay_log(rows, config, parent.live_state if parent else None)
        columns = feature_columns(config.features, config.data)
        shards = encode_data(rows, config.features, columns, parent.features if parent else None)
        config = pipeline.tuned(parent.handover.tuned if parent else {})
        return plan_training(
            shards, config.model, train_of(config), hardware, parent.start if parent else None
        )


def _all_rows(pipeline: Pipeline) -> Path:
    return split_data(Source.open(pipeline.config.data, pipeline.base), run_columns(pipeline.config))


def _new_data(pipeline: Pipeline) -> tuple[Path, Parent | None]:
    """Returns the split and the parent of the next retrain. If it would not train, an InputError says why."""
    from ctrflow.tasks.retraining import NewData, find_new_data  # only this needs MLflow

    new_data = find_new_data.fn(pipeline)
    if not isinstance(new_data, NewData):
        raise InputError(
            f"A retrain would not train: {new_data.reason}. Without --retrain, a run is planned."
        )
    if new_data.bundle:
        raise InputError(
            "A retrain would not train: only side tables are new. Without --retrain, a run is planned."
        )
    return new_data.split, new_data.parent
