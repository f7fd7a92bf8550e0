"""The train stage: shards in, the best weights out."""

import logging
import math
import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.errors import CtrflowError, InputError
from ctrflow.evaluation.metrics import Metrics, Scoreboard
from ctrflow.features.shards import Shard, count_rows, read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.stages import run_stage
from ctrflow.training.loader import shuffled_batches
from ctrflow.training.network import Network
from ctrflow.training.report import ComputePath, TrainingReport, Validation

log = logging.getLogger(__name__)

# Click models often peak within an epoch, so they are validated more often than that.
VALIDATIONS_PER_EPOCH = 4
MIN_STEPS_BETWEEN_VALIDATIONS = 25
PLATEAU_DECAY = 0.5
# With fewer rows each, threads mostly wait for one another, and on a busy machine many times longer.
ROWS_PER_THREAD = 256


def train_model(shards: Path, model: ModelConfig, config: TrainConfig) -> Path:
    """A folder with the weights of the lowest validation loss, and a TrainingReport."""

    def build(folder: Path) -> None:
        torch.manual_seed(config.seed)
        threads = torch.get_num_threads()
        try:
            _Trainer(shards, model, config).fit(folder).write(folder)
        finally:
            torch.set_num_threads(threads)

    return run_stage("train", [shards, model, config], build)


def default_batch_size(rows: int) -> int:
    """A power of two that gives an epoch some hundreds of steps."""
    return 2 ** int(np.clip(math.floor(math.log2(rows / 200)), 6, 12))


class _Trainer:
    def __init__(self, shards: Path, model: ModelConfig, config: TrainConfig) -> None:
        self.shards, self.model, self.config = shards, model, config
        self.device = pick_device(config)
        has_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.use_bf16 = config.precision == "bf16" or (config.precision == "auto" and has_bf16)
        self.network = Network(FittedFeatures.read(shards / STATE), model, config).to(self.device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), config.learning_rate, fused=True)
        self.path = ComputePath(
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU",
            embedding=self.network.embedding.backend if self.network.embedding else "none",
            precision="bf16" if self.use_bf16 else "fp32",
        )

    def fit(self, folder: Path) -> TrainingReport:
        config, paths = self.config, shard_paths(self.shards, "train")
        rows = count_rows(paths)
        batch_size = config.batch_size or default_batch_size(rows)
        torch.set_num_threads(max(1, min(torch.get_num_threads(), batch_size // ROWS_PER_THREAD)))
        epoch_steps = math.ceil(rows / batch_size)
        interval = max(math.ceil(epoch_steps / VALIDATIONS_PER_EPOCH), MIN_STEPS_BETWEEN_VALIDATIONS)
        rng = np.random.default_rng(config.seed)
        batches = chain.from_iterable(shuffled_batches(paths, batch_size, rng) for _ in range(config.epochs))
        log.info(
            "%-9s %s on %s; %s rows in batches of %d",
            "train",
            self.model.type,
            self.path,
            f"{rows:,}",
            batch_size,
        )

        history: list[Validation] = []
        best, stale, trained, seconds = math.inf, 0, 0, 0.0
        for start in range(0, config.epochs * epoch_steps, interval):
            started = time.perf_counter()
            loss, count = self._train_on(islice(batches, interval))
            trained, seconds = trained + count, seconds + time.perf_counter() - started
            step = min(start + interval, config.epochs * epoch_steps)
            metrics = self._validate(loss, step)
            history.append(Validation(step=step, epoch=trained / rows, train_logloss=loss, metrics=metrics))
            line = "%-9s epoch %5.2f  train loss %.4f  validation loss %.4f  AUC %.4f"
            log.info(line, "", trained / rows, loss, metrics.logloss, metrics.auc)
            if metrics.logloss < best:
                best, stale = metrics.logloss, 0
                self.network.save(folder)
            elif (stale := stale + 1) == config.patience:
                break
            elif stale % 2 == 0:
                self._slow_down()
        return TrainingReport(
            model=self.model,
            path=self.path,
            batch_size=batch_size,
            embedding_learning_rate=self.network.embedding_learning_rate,
            history=tuple(history),
            rows_per_second=trained / seconds,
        )

    def _train_on(self, batches: Iterator[Shard]) -> tuple[float, int]:
        """The mean loss and the number of rows. The loss is summed on the device, and read once."""
        self.network.train()
        total, rows = torch.zeros((), device=self.device), 0
        for inputs, labels, _ in batches:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bf16):
                logits = self.network(self.network.batch(inputs))
            loss = binary_cross_entropy_with_logits(logits, torch.from_numpy(labels).to(logits))
            self.optimizer.zero_grad()
            loss.backward()  # this updates the tables
            self.optimizer.step()
            total, rows = total + loss.detach() * len(labels), rows + len(labels)
        if self.network.embedding:
            self.network.embedding.check()
        return float(total) / rows, rows

    def _validate(self, train_loss: float, step: int) -> Metrics:
        board = Scoreboard()
        for inputs, labels, _ in map(read_shard, shard_paths(self.shards, "validation")):
            scores = self.network.score(inputs)
            if not (math.isfinite(train_loss) and np.isfinite(scores).all()):
                raise CtrflowError(
                    f"Training diverged by step {step}: the loss is not finite. "
                    "Lower train.learning_rate or train.embedding_learning_rate."
                )
            board.add(labels, scores)
        return board.metrics()

    def _slow_down(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] *= PLATEAU_DECAY
        if self.network.embedding:
            self.network.embedding.lr *= PLATEAU_DECAY


def pick_device(config: TrainConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("train.device is cuda, but torch sees no GPU. Set it to auto, or check the driver.")
    return torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
