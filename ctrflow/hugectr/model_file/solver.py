"""A model file's solver and optimisers, and their translation into the config's `train` settings."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ctrflow.config.train import TrainConfig
from ctrflow.hugectr.model_file.sections import DATA, DEVICES, Notes, Section


class Solver(Section):
    """The file's `solver` object, which sets the batch size, the training's length and its precision."""

    UNUSED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["gpu", "algorithm_search", "cuda_graph"], DEVICES),
        **dict.fromkeys(
            ["display", "eval_batches", "batchsize_eval", "eval_metrics"],
            "ctrflow validates on all validation rows, and reports its own metrics",
        ),
        **dict.fromkeys(["snapshot", "snapshot_prefix"], "ctrflow keeps its own checkpoints"),
        **dict.fromkeys(
            ["model_file", "embedding_file", "dense_model_file", "sparse_model_file"],
            "HugeCTR's weights are not loaded, so training starts afresh",
        ),
        "input_key_type": DATA,
    }

    lr_policy: Literal["fixed"] = "fixed"
    batchsize: PositiveInt
    max_iter: PositiveInt | None = None
    num_epochs: PositiveInt | None = None
    eval_interval: NonNegativeInt = 0
    mixed_precision: int | None = Field(default=None, ge=1, le=2**24)  # the loss scale
    seed: int | None = Field(default=None, ge=0, lt=2**63)


class Rates(Section):
    """The learning rate and its schedule, which the settings of every optimiser have."""

    learning_rate: PositiveFloat
    warmup_steps: PositiveInt = 1
    decay_start: NonNegativeInt = 0  # 0 for no decay
    decay_steps: PositiveInt = 1
    decay_power: PositiveFloat = 2.0
    end_lr: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _falls(self) -> Self:
        if self.end_lr > self.learning_rate:
            raise ValueError("end_lr cannot be above the learning rate")
        return self

    def schedule(self) -> dict[str, Any]:
        """The warm-up and the decay, as keys of the config's `train` section."""
        warmup = {"warmup_steps": self.warmup_steps if self.warmup_steps > 1 else 0}
        if not self.decay_start:
            return warmup | {"decay": "none"}
        shape = self.model_dump(include={"decay_start", "decay_steps", "decay_power"})
        return warmup | shape | {"decay": "polynomial", "decay_floor": self.end_lr / self.learning_rate}

    def constants(self) -> dict[str, Any]:
        """The optimiser's betas and epsilon, if it has them, as keys of the config's `train` section."""
        return {}


class Sgd(Rates):
    """The settings of plain SGD."""

    UNUSED: ClassVar[dict[str, str]] = {"atomic_update": DEVICES}


class Momentum(Rates):
    """The settings of SGD with classical or Nesterov momentum."""

    momentum_factor: float = Field(ge=0, lt=1)

    def constants(self) -> dict[str, Any]:
        return {"betas": (self.momentum_factor, TrainConfig().betas[1])}


class Adam(Rates):
    """The settings of Adam."""

    beta1: float = Field(ge=0, lt=1)
    beta2: float = Field(ge=0, lt=1)
    epsilon: PositiveFloat

    @model_validator(mode="before")
    @classmethod
    def _alpha(cls, given: Any) -> Any:
        """Accept `alpha`, which is the learning rate's name in HugeCTR v2.1."""
        if isinstance(given, dict) and "alpha" in given:
            if "learning_rate" in given:
                raise ValueError("give alpha or learning_rate, not both")
            return {"learning_rate" if key == "alpha" else key: value for key, value in given.items()}
        return given

    def constants(self) -> dict[str, Any]:
        return {"betas": (self.beta1, self.beta2), "epsilon": self.epsilon}


# For each of HugeCTR's optimisers: its name in ctrflow, and the key of its settings in the file.
_TYPES = {
    "Adam": ("adam", "adam_hparam"),
    "MomentumSGD": ("momentum", "momentum_sgd_hparam"),
    "Nesterov": ("nesterov", "nesterov_hparam"),
    "SGD": ("sgd", "sgd_hparam"),
}


class Optimizer(Section):
    """An `optimizer` object: the file's main one, or that of an embedding layer."""

    type: Literal["Adam", "MomentumSGD", "Nesterov", "SGD"]
    global_update: bool = False
    update_type: Literal["Local", "Global", "LazyGlobal"] | None = None
    adam_hparam: Adam | None = None
    momentum_sgd_hparam: Momentum | None = None
    nesterov_hparam: Momentum | None = None
    sgd_hparam: Sgd | None = None

    @model_validator(mode="after")
    def _has_rates(self) -> Self:
        if getattr(self, key := _TYPES[self.type][1]) is None:
            raise ValueError(f"{self.type} needs the key {key}")
        return self

    @property
    def rule(self) -> str:
        """The optimiser's name in a ctrflow config."""
        return _TYPES[self.type][0]

    @property
    def rates(self) -> Rates:
        """The settings that go with the optimiser's `type`."""
        return getattr(self, _TYPES[self.type][1])


def fill_train(
    train: TrainConfig,
    solver: Solver,
    dense: Optimizer,
    tables: Sequence[Optimizer | None],
    on_gpu: bool,
    notes: Notes,
) -> TrainConfig:
    """Fill the config's `train` section from the file. The keys that the user wrote there win.

    `dense` is the file's main optimiser, and `tables` has each embedding layer's own optimiser, or None.
    `on_gpu` says whether mixed precision can be used. Every approximation is added to `notes`.
    """
    written = {key: getattr(train, key) for key in train.model_fields_set}
    table = _one_for_all_tables(dense, tables, notes)
    settings = {
        **_solver_settings(solver, on_gpu, notes),
        **table.rates.constants(),
        **dense.rates.constants(),
        **dense.rates.schedule(),
        "optimizer": dense.rule,
        "learning_rate": dense.rates.learning_rate,
        "weight_decay": 0.0,
        "embedding_optimizer": table.rule,
        "embedding_learning_rate": table.rates.learning_rate,
        "embedding_weight_decay": 0.0,
        "average": False,
    }
    if not any(tables):  # the tables use the main optimiser, so the user's changes to it reach them too
        written = {
            f"embedding_{k}": written[k] for k in ("optimizer", "learning_rate") if k in written
        } | written
    if changed := [key for key, value in settings.items() if written.get(key, value) != value]:
        changes = ", ".join(f"{key} {written[key]} for {settings[key]}" for key in changed)
        notes.add(f"The config's train section wins: {changes}.")
    if any(settings[key] != value for key, value in table.rates.constants().items()) or (
        table is not dense
        and table.rates.schedule() not in (dense.rates.schedule(), Sgd(learning_rate=1).schedule())
    ):
        notes.add(
            "An embedding's optimizer: approximated; it takes the main one's betas, epsilon and schedule."
        )
    for optimizer in (dense, *filter(None, tables)):
        _note_differences(optimizer, notes)
    if (
        table.rule != "sgd"
        and (table.update_type or ("Global" if table.global_update else "Local")) != "Local"
    ):
        notes.add(
            f"{'update_type' if table.update_type else 'global_update'}: approximated; only the rows that a "
            "batch reads are stepped, and the moments of the others stand still."
        )
    train = TrainConfig.model_validate({"patience": 6, "min_gain": 0} | settings | written)
    notes.add(
        f"{'max_iter' if solver.max_iter else 'solver'}: training also ends after {train.epochs} epochs "
        f"(train.epochs) or {train.patience} validations without a gain (train.patience), and keeps the best "
        "weights. It validates at least once an epoch, and a batch is at most the training rows."
    )
    return train


def _solver_settings(solver: Solver, on_gpu: bool, notes: Notes) -> dict[str, Any]:
    settings = {
        "batch_size": solver.batchsize,
        "max_steps": solver.max_iter,
        "epochs": solver.num_epochs,
        "validate_every": solver.eval_interval or None,
        "seed": solver.seed,
        "precision": "fp16" if solver.mixed_precision and on_gpu else "fp32",
        "loss_scale": solver.mixed_precision,
    }
    if solver.mixed_precision and on_gpu:
        notes.add(
            "mixed_precision: approximated; it is the first loss scale, which then follows the gradients."
        )
    elif solver.mixed_precision:
        notes.add_unused("mixed_precision", "a CPU trains in fp32")
    return {key: value for key, value in settings.items() if value is not None}


def _one_for_all_tables(dense: Optimizer, tables: Sequence[Optimizer | None], notes: Notes) -> Optimizer:
    """The first embedding layer's optimiser, since ctrflow trains all tables with one."""
    first, *others = [optimizer or dense for optimizer in tables] or [dense]
    if any(other != first for other in others):
        notes.add("The embeddings' optimizers differ: approximated; all tables take the first embedding's.")
    return first


def _note_differences(optimizer: Optimizer, notes: Notes) -> None:
    rates = optimizer.rates
    for kind, (_, key) in _TYPES.items():
        if kind != optimizer.type and getattr(optimizer, key):
            notes.add_unused(key, "the optimizer is of another type")
    if not rates.decay_start:
        for key in {"decay_steps", "decay_power", "end_lr"} & rates.model_fields_set:
            notes.add_unused(key, "without decay_start there is no decay")
    elif rates.end_lr:
        notes.add("end_lr: approximated; the decay is scaled to end there, where HugeCTR cuts it off.")
    if isinstance(rates, Adam):
        notes.add("epsilon: approximated; it is added after Adam's bias correction, as in torch, not before.")
    if isinstance(rates, Momentum) and (rates.warmup_steps > 1 or rates.decay_start):
        notes.add("momentum_factor: approximated; a new learning rate also scales the momentum, as in torch.")
