"""The training loop: steps, validation, early stopping and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import Precision, TrainConfig
from ctrflow.errors import CtrflowError
from ctrflow.evaluation.calibration import Calibration
from ctrflow.features.shards import count_rows, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.training.averaging import Average
from ctrflow.training.batches import Batch
from ctrflow.training.capture import CapturedStep
from ctrflow.training.checkpoint import Progress, load_checkpoint, save_checkpoint
from ctrflow.training.defaults import choose_recipe
from ctrflow.training.loader import Loader
from ctrflow.training.memory import peak_bytes, place_tables
from ctrflow.training.network import Network, write_weights
from ctrflow.training.report import ComputePath, TrainingReport, Validation, WarmStart, rank
from ctrflow.training.schedule import rate_share
from ctrflow.training.step import Step
from ctrflow.training.validation import tally
from ctrflow.training.warm_start import warm_start, write_optimizer

log = logging.getLogger(__name__)

LEG_STEPS = 512  # after at most this many, the loss is read and a checkpoint may be written
FEW_STEPS = 20

Watch = Callable[[list[Validation]], None]  # it may raise, to end the training


class DivergedError(CtrflowError):
    pass


class Trainer:
    def __init__(
        self,
        shards: Path,
        sampled: Path,
        model: ModelConfig,
        config: TrainConfig,
        device: torch.device,
        start: WarmStart | None = None,
    ) -> None:
        """The training rows are in `sampled`, which is `shards` unless negatives were down-sampled."""
        self._started, self._is_warm = time.perf_counter(), start is not None
        self.model, self.config, self.device = model, config, device
        features, paths = FittedFeatures.read(shards / STATE), shard_paths(sampled, "train")
        self.network = network = Network(features, model)
        self.recipe = recipe = choose_recipe(
            config, network, sum(map(count_rows, paths)), start.report.batch_size if start else None
        )
        names = [features.sparse[table.features[0]].name for table in network.layout]
        spare = place_tables(network.shapes, names, config, recipe.embedding_weight_decay > 0, device)
        self.loader = Loader(paths, network.features, recipe.batch_size, device)
        scoring_rows = max(recipe.batch_size, network.scoring_rows(device))
        self._held_out = Loader(shard_paths(shards, "validation"), network.features, scoring_rows, device)
        self.step = Step(network, config, recipe, device, precision := _precision(config, device))
        if start:
            warm_start(start, self.step, shards, config, recipe.batch_size)
        self._captured = CapturedStep(
            self.step, is_ragged=bool(features.bag_features), enabled=config.cuda_graph
        )
        self._best = {
            name: torch.empty(w.shape, dtype=w.dtype, device=spare) for name, w in network.weights().items()
        }
        self._average = Average(self.step) if recipe.average_every else None
        self.progress = Progress()
        self.path = ComputePath(
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            embedding=network.embedding.backend if network.embedding else "none",
            precision=precision,
        )

    def fit(self, folder: Path, checkpoints: Path, watch: Watch | None = None) -> None:
        """Leaves the best weights and a TrainingReport in `folder`. It goes on from a checkpoint, if any."""
        config, recipe, rows = self.config, self.recipe, f"{self.loader.rows:,}"
        log.info(
            "%-9s %s on %s; %s rows in batches of %d",
            "train",
            self.model.type,
            self.path,
            rows,
            recipe.batch_size,
        )
        if recipe.steps < max(recipe.warmup_steps, 0 if self._is_warm else FEW_STEPS):
            log.warning(
                "Warning: training ends after %d steps, with a warm-up of %d, so the model may learn little. "
                "Lower train.batch_size or train.warmup_steps, or raise train.epochs or train.max_steps.",
                recipe.steps,
                recipe.warmup_steps,
            )
        if saved := load_checkpoint(checkpoints, self._state(), self.device):
            self.progress, self._captured.capacity = saved, saved.id_capacity
            self.step.state_changed()
            log.info("%-9s resumed at step %s", "", f"{saved.step:,}")
        progress, startup, last_saved = self.progress, 0.0, time.monotonic()
        with closing(self.loader.shuffled(config.seed, progress.step)) as batches:
            while True:
                to_validation = recipe.validate_every - progress.step % recipe.validate_every
                steps = min(to_validation, recipe.steps - progress.step, LEG_STEPS if startup else 1)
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
                if progress.step == recipe.steps or progress.stale == config.patience:
                    break
                if time.monotonic() - last_saved >= config.checkpoint_every.seconds:
                    progress.id_capacity = self._captured.capacity
                    save_checkpoint(checkpoints, self._state(), progress, self.device)
                    last_saved = time.monotonic()
        write_weights(self._best, folder)
        write_optimizer(self.step, config, folder)
        step_seconds = progress.seconds / progress.timed_steps if progress.timed_steps else startup
        TrainingReport(
            model=self.model,
            path=self.path,
            batch_size=recipe.batch_size,
            embedding_learning_rate=recipe.embedding_learning_rate,
            monitor=config.monitor,
            history=tuple(progress.history),
            calibration=progress.calibration,
            rows_per_second=self.loader.rows / self.loader.steps / step_seconds,
            startup_seconds=startup,
            peak_memory_bytes=peak_bytes(self.device),
        ).write(folder)

    def train_on(self, batches: Iterator[Batch]) -> None:
        """One step for each. It returns once the device has finished them."""
        self.network.train()
        progress, recipe, first = self.progress, self.recipe, self.progress.step
        for batch in batches:
            share = rate_share(
                self.config, progress.step, recipe.warmup_steps, recipe.steps, progress.plateaus
            )
            self.step.set_rates(share)
            self._captured(batch)
            progress.step += 1
            if self._average and recipe.average_every and progress.step % recipe.average_every == 0:
                self._average.add(progress.step // recipe.average_every)
        if not math.isfinite(self.step.mean_loss()):
            raise self._diverged(f"in steps {first + 1:,} to {progress.step:,}: the loss or its gradient")

    def validate(self) -> None:
        self.network.eval()
        # Keeping a share of the non-clicks multiplies the odds of a click by its inverse.
        progress, shift = self.progress, math.log(self.config.negative_rate)
        scores = tally(self.step.logits, self._held_out, shift, self.device)
        if not math.isfinite(scores.logloss):
            raise self._diverged(f"by step {progress.step:,}: the validation loss")
        epoch, loss, metrics = (
            progress.step / self.loader.steps,
            self.step.mean_loss(restart=True),
            scores.metrics(),
        )
        line = "%-9s epoch %5.2f  train loss %.4f  validation loss %.4f  AUC %.4f"
        log.info(line, "", epoch, loss, metrics.logloss, metrics.auc)
        monitor = self.config.monitor
        if all(rank(metrics, monitor) < rank(earlier.metrics, monitor) for earlier in progress.history):
            for name, weight in self.network.weights().items():
                self._best[name].copy_(weight)
            fitted = scores.calibration() if self.config.calibrate else Calibration()
            progress.calibration = Calibration(scale=fitted.scale, shift=fitted.shift + fitted.scale * shift)
            progress.stale = 0
        elif progress.step > self.recipe.warmup_steps:
            progress.stale += 1
            progress.plateaus += progress.stale % 2 == 0
        progress.history.append(
            Validation(step=progress.step, epoch=epoch, train_logloss=loss, metrics=metrics)
        )

    def _state(self) -> dict[str, Tensor]:
        copies = {"best": self._best, "average": self._average.weights if self._average else {}}
        named = {f"{copy}.{name}": w for copy, weights in copies.items() for name, w in weights.items()}
        return self.step.state() | named

    def _diverged(self, what: str) -> DivergedError:
        wider = ", or use precision: bf16" if self.path.precision == "fp16" else ""
        return DivergedError(
            f"Training diverged {what} is not finite. Lower train.learning_rate or "
            f"train.embedding_learning_rate, or set train.warmup_steps or train.clip_norm{wider}."
        )


def _precision(config: TrainConfig, device: torch.device) -> Precision:
    if config.precision != "auto":
        return config.precision
    return (
        "bf16"
        if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        else "fp32"
    )
