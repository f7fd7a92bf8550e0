"""The work of `ctrflow.compare`: measuring models on the same test rows, as the gate does."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ctrflow.bundle.model import Model
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.tasks import Task
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.gate.compatibility import lacking_constants, needed_columns, rows_for_both
from ctrflow.evaluation.gate.evidence import CONFIDENCE, Evidence, ScoredRows, blocks_of
from ctrflow.evaluation.gate.ranking import group_aucs
from ctrflow.evaluation.gate.unseen import unseen_rows
from ctrflow.evaluation.metrics.auc_difference import auc_difference
from ctrflow.evaluation.scores import SplitScorer
from ctrflow.evaluation.stage import columns_by_name, counted_rows
from ctrflow.experiments.comparison import Comparison, Standing
from ctrflow.experiments.experiment import Experiment
from ctrflow.experiments.recipe import ConfigLike, make_recipe
from ctrflow.experiments.split_rows import SplitRows
from ctrflow.registry.reference import locate
from ctrflow.stages import using_stages
from ctrflow.tasks import steps
from ctrflow.tasks.training_summary import TrainingSummary
from ctrflow.training.resolving import resolve_config


def compare_models(config: ConfigLike | None, models: Mapping[str, Any]) -> Comparison:
    """Compares the models with the first of them. `ctrflow.compare` describes the arguments."""
    if not models or isinstance(config, Model):
        raise InputError("Give each model a name, as in compare(a=a, b=b).")
    with using_stages():
        split = _split_of(config, models)
        data, notes = split.summary(), list[str]()
        bundles = {name: Bundle(folder) for name, one in models.items() if (folder := _bundle_folder(one))}
        outside = {
            n: _checked_scores(n, one, data.rows["test"]) for n, one in models.items() if n not in bundles
        }
        common = _rows_for_all(split, bundles, keeps_order=bool(outside))
        is_new = _new_rows(common, bundles, notes)
        scores = {name: _test_scores(name, bundles, split, common, notes) for name in bundles}
        judged = _JudgedRows(split, common, is_new)

        tasks = {}
        for task in data.tasks:
            numbers = {name: own.manifest.data.number_of(task) for name, own in bundles.items()}
            found = {name: scores[name][:, number] for name, number in numbers.items() if number is not None}
            found |= outside if task == data.main_task else {}
            if next(iter(models)) in found:
                tasks[task.name] = judged.standings(task, {n: found[n] for n in models if n in found})
    if not tasks[data.main_task.name]:
        raise InputError(f"The {judged.count:,} test rows that can be compared do not hold both classes.")
    notes += [f"Rows are weighted by {quote(data.weight.name)}."] if data.weight else []
    return Comparison(
        rows=judged.count,
        tasks={label: standings for label, standings in tasks.items() if standings},
        group=split.config.evaluation.ranked_by,
        notes=tuple(dict.fromkeys(notes)),
    )


def _split_of(config: ConfigLike | None, models: Mapping[str, Any]) -> SplitRows:
    """Returns the split whose test rows are used: that of the config, or else of the first experiment."""
    if config is not None:
        recipe = make_recipe(config)
        resolved = resolve_config(recipe.config, recipe.base)
        source = steps.find_data(resolved, recipe.base)
        return SplitRows(resolved, source, steps.split(resolved, source))
    for model in models.values():
        if isinstance(model, Experiment):
            return model.split
    raise InputError(
        "There are no test rows to compare on, since no model is a result of ctrflow.fit.",
        'Name the config that has them first, as in compare("ads.yaml", old="ads/1", new="ads/2").',
    )


def _bundle_folder(model: Any) -> Path | None:
    """Returns the folder of a ctrflow model's bundle, or None for anything else."""
    if isinstance(model, Model):
        return model.folder
    if isinstance(model, TrainingSummary):
        return model.bundle
    return locate(model).folder if isinstance(model, str | PathLike) else None


def _checked_scores(name: str, given: Any, rows: int) -> np.ndarray:
    """Returns another library's scores as [rows] float32, or raises InputError."""
    try:
        scores = np.asarray(given, np.float32)
    except (TypeError, ValueError):
        raise InputError(
            f"{quote(name)} has the type {type(given).__name__}, and is no ctrflow model or array of scores.",
            "For another library's model, give its probabilities for test_rows().",
        ) from None
    if scores.shape not in ((rows,), (rows, 1)):
        hint = "Of predict_proba's two columns, give the second." if scores.shape == (rows, 2) else ""
        raise InputError(
            f"{quote(name)} has the shape {scores.shape}, but there are {rows:,} test rows.",
            hint or "Give one score for each of test_rows(), in that order.",
        )
    scores = scores.ravel()
    for row in np.flatnonzero(~((scores >= 0) & (scores <= 1)))[:1]:
        raise InputError(
            f"{scores[row]:g} is no probability from 0 to 1.", file=quote(name), row=int(row) + 1
        )
    return scores


def _rows_for_all(split: SplitRows, bundles: Mapping[str, Bundle], keeps_order: bool) -> Path:
    """Returns the split's folder, or that of a new split of its files if a model needs other columns.

    Other columns can move rows to quarantine, or tell apart rows that were copies. With `keeps_order`, such a
    change of the test rows raises an InputError, since outside scores would no longer match them.
    """
    data = split.summary()
    lacking: dict[Column, str] = {}  # each with the name of a model that needs it
    for name, bundle in bundles.items():
        if not data.main_task.has_target_of(task := bundle.manifest.data.main_task):
            raise InputError(
                f"{quote(name)} predicts {task.target}, but these rows have {data.main_task.target}."
            )
        lacking |= dict.fromkeys(needed_columns(bundle) - set(data.columns), name)
    if not lacking:
        return split.folder
    try:
        common = split_data(split.source, [*data.columns, *lacking])
    except InputError as error:
        names = " or ".join(map(quote, dict.fromkeys(lacking.values())))
        raise InputError(f"{names} cannot score these rows. {error}") from error
    raw = [column for column in data.columns if not column.live]
    if keeps_order and not np.array_equal(_test_hashes(common, raw), _test_hashes(split.folder, raw)):
        raise InputError(
            f"{quote(next(iter(lacking.values())))} reads more columns, which changes the test rows, so the "
            "outside scores do not match them.",
            "Put the model with the most columns first, and score its test_rows().",
        )
    return common


def _test_hashes(split: Path, columns: Sequence[Column]) -> np.ndarray:
    return np.concatenate([row_hashes(table, columns) for table in read_part(split, "test")])


def _new_rows(split: Path, bundles: Mapping[str, Bundle], notes: list[str]) -> list[np.ndarray]:
    """Returns [rows] bool for each test partition: which rows no model was trained or validated on."""
    is_new = [np.ones(len(table), bool) for table in read_part(split, "test", keys=())]
    for name, bundle in bundles.items():
        before = sum(map(np.count_nonzero, is_new))
        masks = unseen_rows(bundle.folder, bundle.features.columns, split)()
        is_new = [mask & own for mask, own in zip(is_new, masks, strict=True)]
        if not (left := sum(map(np.count_nonzero, is_new))):
            raise InputError(
                f"{quote(name)} was trained or validated on these test rows, or on later ones.",
                "Put the model with the newest data first, so that its test rows are used.",
            )
        if left < before:
            notes.append(
                f"{before - left:,} test rows are left out, since {quote(name)} may have learnt them."
            )
    return is_new


def _test_scores(
    name: str, bundles: Mapping[str, Bundle], split: SplitRows, common: Path, notes: list[str]
) -> np.ndarray:
    """Returns one model's [test rows, tasks] scores, under every model's `serve_as`."""
    bundle = bundles[name]
    constants = {c.column: c for other in bundles.values() for c in lacking_constants(bundle, other)}
    for column, constant in constants.items():
        value = f"{quote(column.name)} set to {quote(constant.value)}"
        notes.append(f"{quote(name)} is scored with {value}, since another model has that as serve_as.")
    rows = rows_for_both(bundle, split.source, common)
    return SplitScorer(bundle, rows, split.config.train.device, list(constants.values())).test_scores()


class _JudgedRows:
    """The test rows that count in a comparison."""

    def __init__(self, split: SplitRows, common: Path, is_new: list[np.ndarray]) -> None:
        columns, evaluation = columns_by_name(SplitSummary.read(common)), split.config.evaluation
        self._user, self._group = (columns[n] if n else None for n in (evaluation.user, evaluation.ranked_by))
        self._scratch = common.parent
        self._pieces = list(counted_rows(common, [*filter(None, [self._user, self._group])], is_new))
        self.count = sum(len(table) for table, _ in self._pieces)

    def standings(self, task: Task, scores: Mapping[str, np.ndarray]) -> dict[str, Standing]:
        """Measures each model's [test rows] scores. The result is empty unless the rows have both classes."""
        if not self._pieces:
            return {}
        labels, weights, blocks, positions = map(np.concatenate, zip(*self._labelled(task), strict=True))
        if len(np.unique(labels)) < 2:
            return {}
        first = next(iter(scores.values()))[positions]
        ranked = (
            group_aucs(self._pieces, [*scores.values()], task, self._group, self._scratch)
            if self._group
            else []
        )
        found = {}
        for number, (name, own) in enumerate(scores.items()):
            rows = ScoredRows(labels, weights, own[positions], first, blocks)
            evidence = Evidence(task.click_rates["train"], by_user=bool(self._user)).add(rows)
            group_auc, group_gain = ranked[number] if ranked else (None, None)
            found[name] = Standing(
                auc=evidence.auc,
                logloss=evidence.challenger.log_loss(),
                predicted_over_observed=evidence.challenger.mean_score() / evidence.challenger.click_rate(),
                group_auc=group_auc,
                auc_difference=auc_difference(labels, weights, rows.challenger, first, blocks, CONFIDENCE),
                logloss_difference=evidence.difference,
                group_auc_difference=group_gain,
            )
        return found

    def _labelled(self, task: Task) -> Iterator[list[np.ndarray]]:
        """Yields the labels, weights, blocks and positions of the rows that have this task's label."""
        start = 0
        for table, positions in self._pieces:
            weights, blocks = task.weights(table), blocks_of(table, self._user, start)
            start += len(table)
            yield [values[weights > 0] for values in (task.labels(table), weights, blocks, positions)]
