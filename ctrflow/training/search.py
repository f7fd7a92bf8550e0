"""A search for better settings with Optuna, judged on the validation rows alone."""

import gc
import json
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import optuna
from filelock import FileLock
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from ctrflow.config.schema import Config
from ctrflow.config.tuning import Choices, Dimension
from ctrflow.environment import home
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import discard, settings_digest
from ctrflow.training.loop.trainer import DivergedError
from ctrflow.training.report import TrainingReport, Validation, metric_key
from ctrflow.training.stage import train_model

RANDOM_TRIALS = 5  # settings are drawn at random until this many trials have ended
UNPRUNED_TRIALS = 3  # no trial is stopped early until this many are complete
UNPRUNED_VALIDATIONS = 2  # no trial is stopped at one of its first validations
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "diverged": TrialState.FAIL}


class Trial(Record):
    """One training of a search, with the settings that it tried."""

    number: int
    choices: Choices  # empty in the first trial, which trains the config as it is
    state: Literal["complete", "pruned", "diverged"]
    history: tuple[Validation, ...]
    weights: str | None  # the name of its train stage, which is deleted once another trial is better


class Search(StoredRecord):
    """The trials of a search so far. They are stored after each trial, so that the search can be resumed."""

    FILE: ClassVar[str] = "search.json"

    trials: tuple[Trial, ...] = ()


def best_trial(trials: list[Trial], config: Config) -> Trial | None:
    """The complete trial with the best validation by `train.monitor`, or None if no trial is complete."""
    complete = (trial for trial in trials if trial.state == "complete")
    return min(complete, key=lambda trial: min(_losses(trial.history, config)), default=None)


def search(
    config: Config, space: Mapping[str, Dimension], shards: Path, chosen: Callable[[Choices], Config]
) -> Generator[Trial, None, None]:
    """Run trials without end, and yield each. The caller decides when to stop.

    `space` has the range of each key, and `chosen` makes the config for a trial's choices. The stored trials
    of an earlier search with the same shards, settings and space come first, so a search that was killed goes
    on.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    folder = _folder(config, space, shards)
    folder.mkdir(exist_ok=True)
    ranges = {key: _distribution(dimension) for key, dimension in space.items()}
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        trials = stored_trials(config, space, shards)
        yield from list(trials)
        while True:
            # Each trial gets a new study, so that a search which was interrupted takes the same course.
            study = optuna.create_study(
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=RANDOM_TRIALS, seed=(config.train.seed + len(trials)) % 2**32
                ),
                pruner=optuna.pruners.MedianPruner(
                    n_startup_trials=UNPRUNED_TRIALS, n_warmup_steps=UNPRUNED_VALIDATIONS
                ),
            )
            study.add_trials([_for_optuna(trial, ranges, config) for trial in trials])
            trials.append(_run_trial(study.ask(ranges if trials else {}), shards, chosen))
            draft = folder / ".draft"
            draft.mkdir(exist_ok=True)
            Search(trials=tuple(trials)).write(draft)
            (draft / Search.FILE).replace(folder / Search.FILE)
            # The first trial's weights are kept too, since a run without tuning can reuse them.
            spared = {trial.weights for trial in (trials[0], best_trial(trials, config)) if trial}
            for name in filter(None, {trial.weights for trial in trials} - spared):
                discard(home() / "stages" / name)
            yield trials[-1]


def stored_trials(config: Config, space: Mapping[str, Dimension], shards: Path) -> list[Trial]:
    """The trials that earlier searches have finished, which `search` yields first."""
    folder = _folder(config, space, shards)
    return list(Search.read(folder).trials) if (folder / Search.FILE).exists() else []


def _folder(config: Config, space: Mapping[str, Dimension], shards: Path) -> Path:
    search_key = settings_digest([shards.name, config.model, config.train, space])[:16]
    return home() / "stages" / f"search-{search_key}"


def _run_trial(asked: optuna.Trial, shards: Path, chosen: Callable[[Choices], Config]) -> Trial:
    choices = {
        key: json.loads(value) if isinstance(value, str) else value for key, value in asked.params.items()
    }
    config = chosen(choices)
    history: list[Validation] = []

    def watch(so_far: list[Validation]) -> None:
        history[:] = so_far
        asked.report(_losses(history, config)[-1], len(history) - 1)
        if asked.should_prune():
            raise optuna.TrialPruned

    try:
        weights = train_model(shards, config.model, config.train, watch=watch)
    except (optuna.TrialPruned, DivergedError) as end:
        state: Literal["pruned", "diverged"] = "diverged" if isinstance(end, DivergedError) else "pruned"
        return Trial(number=asked.number, choices=choices, state=state, history=tuple(history), weights=None)
    finally:
        gc.collect()  # a trainer is part of reference cycles, and would keep its tables in memory
    whole = TrainingReport.read(weights).history
    return Trial(number=asked.number, choices=choices, state="complete", history=whole, weights=weights.name)


def _losses(history: Sequence[Validation], config: Config) -> list[float]:
    """The value to minimise at each validation: minus the AUC, or the log loss, as `train.monitor` says."""
    return [
        metric_key(check.metrics, config.train.monitor)[config.train.monitor != "auc"] for check in history
    ]


def _distribution(dimension: Dimension) -> BaseDistribution:
    """Optuna's form of a range. A choice among values is given as JSON texts, since Optuna takes no lists."""
    if dimension.low is None or dimension.high is None:
        return CategoricalDistribution(list(map(json.dumps, dimension.values)))
    if isinstance(dimension.low, int) and isinstance(dimension.high, int):
        return IntDistribution(dimension.low, dimension.high, log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _for_optuna(
    trial: Trial, ranges: Mapping[str, BaseDistribution], config: Config
) -> optuna.trial.FrozenTrial:
    losses = _losses(trial.history, config)
    return optuna.trial.create_trial(
        state=_STATES[trial.state],
        value=min(losses) if trial.state == "complete" else None,
        params={
            key: json.dumps(value) if isinstance(ranges[key], CategoricalDistribution) else value
            for key, value in trial.choices.items()
        },
        distributions={key: ranges[key] for key in trial.choices},
        intermediate_values=dict(enumerate(losses)),
    )
