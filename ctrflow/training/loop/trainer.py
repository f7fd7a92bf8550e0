"""The training loop: steps, validation, early stopping and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from itertools import chain, islice
from pathlib import Path

import torch

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.errors import CtrflowError
from ctrflow.evaluation.metrics.calibration import Calibration
from ctrflow.features.shards.files import shard_paths
from ctrflow.training.checkpoints.best_weights import BestWeights
from ctrflow.training.checkpoints.checkpoint import Progress, lacks, load_checkpoint, save_checkpoint
from ctrflow.training.checkpoints.warm_start import warm_start, write_optimizer
from ctrflow.training.distributed.process_group import ALONE, ProcessGroup
from ctrflow.training.loading.batches import Batch
from ctrflow.training.loading.loader import Loader
from ctrflow.training.loop.averaging import Average
from ctrflow.training.loop.cuda_graph import CapturedStep
from ctrflow.training.loop.row_count import counting_rows
from ctrflow.training.loop.schedule import rate_share
from ctrflow.training.loop.step import Step
from ctrflow.training.loop.validation import score_validation
from ctrflow.training.planner.choosing import make_plan
from ctrflow.training.planner.demand import measure_demand
from ctrflow.training.planner.hardware import peak_bytes
from ctrflow.training.planner.plan import Plan
from ctrflow.training.report import ComputePath, TrainingReport, Validation, WarmStart, metric_key
from ctrflow.training.spec import TrainingSpec
from ctrflow.training.tables.pretrained import start_from_vectors
from ctrflow.training.tables.slices import RowRange

log = logging.getLogger(__name__)

STEPS_PER_CHECK = 512  # after at most this many steps, the loss is read and a checkpoint may be written
FEW_STEPS = 20  # a training from scratch with fewer steps gets a warning

# A callback that is given all validations so far, after each one. It may raise, to end the training.
Watch = Callable[[list[Validation]], None]


class DivergedError(CtrflowError):
    """A training's loss or gradient is no longer finite."""


class Trainer:
    """One process's part of a training. Building a trainer allocates the model, and `fit` trains it."""

    def __init__(
        self,
        shards: Path,
        sampled: Path,
        model: ModelConfig,
        config: TrainConfig,
        device: torch.device,
        start: WarmStart | None = None,
        plan: Plan | None = None,
        group: ProcessGroup = ALONE,
    ) -> None:
        """Allocate the model on `device`, with the weights of `start` if one is given.

        `shards` is the features stage's folder, and `sampled` is the folder with the training shards. Without
        a `plan`, one is made for this machine.
        """
        self._started = time.perf_counter()
        self._is_warm = start is not None
        self.model, self.config, self.device, self._group = model, config, device, group
        spec = TrainingSpec.of(shards, sampled, model, config, start)
        features, paths, network, recipe, pretrained = spec
        self.network, self.recipe = network, recipe
        self.plan = plan = plan or make_plan(measure_demand(spec, config), config)
        self.loader = Loader(paths, network.features, recipe.batch_size, device, group, network.details)
        # The GPU's row cache is sized for training batches, so with host tables validation uses that size.
        rows = max(recipe.batch_size, 0 if plan.pools else network.scoring_rows(device))
        self._held_out = Loader(
            shard_paths(shards, "validation"), network.features, rows, device, group, network.details
        )
        for values in network.state_dict().values():  # a custom model may draw from a generator of its own
            group.copy_leaders(values)
        self.step = Step(network, config, recipe, plan, device, group)
        if pretrained and network.embedding:
            for table, held in network.embedding.weights().items():
                if table in pretrained:
                    start_from_vectors(pretrained[table], held)
            self.step.state_changed()
        if start:
            warm_start(start, self.step, shards, config, recipe.batch_size)
        if not group.leads:  # all processes drew the same weights, but each needs its own dropout masks
            torch.manual_seed((config.seed + group.rank) % 2**63)
        self._captured = CapturedStep(
            self.step,
            is_ragged=bool(features.bag_features) or group.count > 1,
            enabled=config.cuda_graph and group.backend != "gloo",
        )
        self._best: BestWeights | None = None
        self._average = Average(self.step) if recipe.average_every else None
        self.progress = Progress()
        self.path = ComputePath(
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            embedding=("triton" if device.type == "cuda" else "numba") if network.embedding else "none",
            precision=plan.precision,
            placement=plan.placement,
            processes=group.count,
        )

    def fit(self, folder: Path, checkpoints: Path, watch: Watch | None = None) -> None:
        """Train until the last step or an early stop, and write the results to `folder`.

        The results are the best weights, the optimisers' state and a `TrainingReport`. Checkpoints go to the
        folder `checkpoints`, and training resumes from one that is already there.
        """
        config, recipe = self.config, self.recipe
        log.info(
            "%-9s %s on %s; %s rows in batches of %d",
            "train",
            self.model.type,
            self.path,
            f"{self.loader.rows:,}",
            recipe.batch_size,
        )
        if recipe.steps < max(recipe.warmup_steps, 0 if self._is_warm else FEW_STEPS):
            log.warning(
                "Warning: training ends after %d steps, with a warm-up of %d, so the model may learn little. "
                "Lower train.batch_size or train.warmup_steps, or raise train.epochs or train.max_steps.",
                recipe.steps,
                recipe.warmup_steps,
            )
        group = self._group
        best = self.keep_best_weights(folder)
        # Release 0.1.0 kept no average of tables over 256 MB. One then starts from the restored weights.
        if lacks(checkpoints, "average."):
            self._average = None
        if saved := load_checkpoint(checkpoints, self._state(), self.device, group):
            self.progress, self._captured.capacity = saved, saved.id_capacity
            self.step.state_changed()
            log.info("%-9s resumed at step %s", "", f"{saved.step:,}")
        if recipe.average_every and not self._average:
            self._average = Average(self.step)
        progress = self.progress
        startup = 0.0  # seconds up to the end of the first step, which runs alone and is not timed
        last_saved = time.monotonic()
        with (
            closing(self.loader.shuffled(config.seed, progress.step)) as shuffled,
            counting_rows(shuffled, self.loader, progress.step, recipe.steps) as batches,
        ):
            while True:
                to_validation = recipe.validate_every - progress.step % recipe.validate_every
                steps = min(to_validation, recipe.steps - progress.step, STEPS_PER_CHECK if startup else 1)
                started = time.perf_counter()
                self.train_on(islice(batches, steps))
                if startup:
                    progress.timed_steps += steps
                    progress.seconds += time.perf_counter() - started
                startup = startup or time.perf_counter() - self._started
                if steps == to_validation or progress.step == recipe.steps:
                    with self._average.in_place() if self._average else nullcontext():
                        self.validate()
                    if watch:
                        watch(progress.history)
                    has_stalled = progress.stale >= recipe.patience and progress.step >= recipe.min_steps
                    if progress.step == recipe.steps or has_stalled:
                        break
                if group.all(time.monotonic() - last_saved >= config.checkpoint_every.seconds):
                    progress.id_capacity = self._captured.capacity
                    save_checkpoint(checkpoints, self._state(), progress, self.device, group)
                    last_saved = time.monotonic()
        best.write()
        write_optimizer(self.step, config, folder, group)
        # The gather is also a barrier, so the report is written after every process's files.
        peak = int(group.of_each(torch.tensor(peak_bytes(self.device))).max())
        if group.leads:
            self._report(startup, peak).write(folder)

    def keep_best_weights(self, folder: Path) -> BestWeights:
        """Allocate the copy of the best weights.

        From now on, each validation that is the best so far fills it.
        """
        group = self._group
        self._best = BestWeights(self.network.weights(group), self.plan, folder, self.device, group)
        return self._best

    def _report(self, startup: float, peak: int) -> TrainingReport:
        config, recipe, progress = self.config, self.recipe, self.progress
        hit_rate = self.network.embedding.hit_rate() if self.network.embedding else None
        if hit_rate is not None:
            log.info("%-9s the GPU's cache served %.1f%% of the lookups in host tables", "", 100 * hit_rate)
        step_seconds = progress.seconds / progress.timed_steps if progress.timed_steps else startup
        return TrainingReport(
            model=self.model,
            path=self.path,
            batch_size=recipe.batch_size,
            embedding_learning_rate=recipe.embedding_learning_rate,
            monitor=config.monitor,
            history=tuple(progress.history),
            calibration=progress.calibration,
            other_calibrations=tuple(progress.other_calibrations),
            rows_per_second=self.loader.rows / self.loader.steps / step_seconds,
            startup_seconds=startup,
            peak_memory_bytes=peak,
            hit_rate=hit_rate,
        )

    def train_on(self, batches: Iterator[Batch]) -> None:
        """Take one step for each batch, and wait for the device.

        Raises DivergedError if the loss is not finite.
        """
        self.network.train()
        progress, recipe = self.progress, self.recipe
        first, every = progress.step, recipe.average_every
        # A snapshot reads the tables, which must not happen while `feed` has rows on their way to the device.
        # So the batches are fed in runs that each end at a snapshot.
        for coming in batches:
            run = chain([coming], islice(batches, every - progress.step % every - 1 if every else None))
            for batch in self.network.feed(run):
                share = rate_share(
                    self.config, progress.step, recipe.warmup_steps, recipe.steps, progress.plateaus
                )
                self.step.set_rates(share)
                self._captured(batch)
                progress.step += 1
            if self._average and every and progress.step % every == 0:
                self._average.add(progress.step // every)
        if not math.isfinite(self.step.mean_loss()):
            raise self._diverged(f"in steps {first + 1:,} to {progress.step:,}: the loss or its gradient")

    def validate(self) -> None:
        """Score the validation rows, and add the result to the history.

        If the main task does better than ever, keep the weights and calibrate every task.
        """
        self.network.eval()
        self.network.share_buffers(self._group)
        progress = self.progress
        # Training on a share of the non-clicks divides the odds of a click by that share. This undoes it.
        shift = math.log(self.config.negative_rate)
        scores, *others = score_validation(self.step, self._held_out, shift, self._group)
        if not all(math.isfinite(task.logloss) for task in (scores, *others)):
            raise self._diverged(f"by step {progress.step:,}: the validation loss")
        epoch = progress.step / self.loader.steps
        loss = self.step.mean_loss(restart=True)
        metrics = scores.metrics()
        line = "%-9s epoch %5.2f  train loss %.4f  validation loss %.4f  AUC %.4f"
        log.info(line, "", epoch, loss, metrics.logloss, metrics.auc)
        monitor = self.config.monitor
        earlier = [metric_key(validation.metrics, monitor) for validation in progress.history]
        if all(metric_key(metrics, monitor) < key for key in earlier):
            if self._best:
                self._best.keep(self.network.weights())
            fitted, *progress.other_calibrations = (
                task.calibration() if self.config.calibrate else Calibration() for task in (scores, *others)
            )
            progress.calibration = Calibration(scale=fitted.scale, shift=fitted.shift + fitted.scale * shift)
        up_to_last_gain = earlier[: len(earlier) - progress.stale]
        if all(metric_key(metrics, monitor, self.recipe.min_gain) < key for key in up_to_last_gain):
            progress.stale = 0
        elif progress.step > self.recipe.warmup_steps:
            progress.stale += 1
            progress.plateaus += progress.stale % 2 == 0
        progress.history.append(
            Validation(step=progress.step, epoch=epoch, train_logloss=loss, metrics=metrics)
        )

    def _state(self) -> dict[str, RowRange]:
        """Writable views of every tensor that a checkpoint holds, by its name there."""
        assert self._best
        group, tables, best = self._group, self.network.embedding, self._best.slices
        state = {name: RowRange.common(values, group) for name, values in self.step.state().items()}
        state |= {f"best.{name}": part for name, part in best.items()}
        for name, values in self._average.weights.items() if self._average else ():
            state[f"average.{name}"] = best[name]._replace(values=values)
        if tables and (settings := tables.settings()) is not None:
            state["tables.settings"] = RowRange.common(settings, group)
            state |= {
                f"tables.{n}.{kind}": part
                for n, kinds in tables.state().items()
                for kind, part in kinds.items()
            }
        return state

    def _diverged(self, what: str) -> DivergedError:
        wider = ", or use precision: bf16" if self.path.precision == "fp16" else ""
        return DivergedError(
            f"Training diverged {what} is not finite. Lower train.learning_rate or "
            f"train.embedding_learning_rate, or set train.warmup_steps or train.clip_norm{wider}."
        )
