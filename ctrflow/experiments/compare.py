"""The work of `ctrflow.compare`: measuring models on the same test rows, as the gate does."""

from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ctrflow.bundle.model import Model
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.partitions import partition_sizes
from ctrflow.data.tasks import Task
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.gate.evidence import CONFIDENCE, Evidence, ScoredRows, blocks_of
from ctrflow.evaluation.gate.ranking import counts_by, group_aucs
from ctrflow.evaluation.metrics.auc_difference import auc_difference
from ctrflow.evaluation.stage import columns_by_name, counted_rows
from ctrflow.experiments.common_rows import CommonRows, score_on_common_rows
from ctrflow.experiments.comparison_table import ComparedModel, Comparison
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
        own_splits = {name: one.split for name, one in models.items() if isinstance(one, Experiment)}
        split = _split_of(config, own_splits)
        data, group = split.summary(), split.config.evaluation.ranked_by
        bundles = {name: Bundle(folder) for name, one in models.items() if (folder := _bundle_folder(one))}
        outside = {
            n: _checked_scores(n, one, data.rows["test"]) for n, one in models.items() if n not in bundles
        }
        common = score_on_common_rows(split, bundles, own_splits, has_outside_scores=bool(outside))
        notes = [*common.notes, *_notes_on(outside, next(iter(own_splits)) if config is None else None)]
        if group and any(counts_by(bundle, group) for bundle in bundles.values()):
            notes.append(f"There is no AUC within {quote(group)}, since live features count by that column.")
            group = None
        judged = _JudgedRows(common, split.config.evaluation.user, group)

        tasks = {}
        for task in data.tasks:
            numbers = {name: own.manifest.data.number_of(task) for name, own in bundles.items()}
            found = {name: common.scores[name][:, n] for name, n in numbers.items() if n is not None}
            found |= outside if task == data.main_task else {}
            if next(iter(models)) not in found:
                continue
            if compared := judged.compare(task, {name: found[name] for name in models if name in found}):
                tasks[task.name] = compared
            else:
                notes.append(f"The rows that can be compared do not hold both classes of {quote(task.name)}.")
                if task == data.main_task:
                    raise InputError(notes[-1])
    notes += [f"Rows are weighted by {quote(data.weight.name)}."] if data.weight else []
    return Comparison(rows=judged.count, tasks=tasks, group=group, notes=tuple(notes))


def _notes_on(outside: Mapping[str, np.ndarray], first_experiment: str | None) -> Iterator[str]:
    """Yields what a user should check about outside scores."""
    if outside and first_experiment:
        yield f"Arrays of scores are matched by position to {first_experiment}.test_rows()."
    for name in (name for name, scores in outside.items() if np.isin(scores, (0, 1)).all()):
        yield f"{quote(name)} has only 0 and 1, so it seems to hold classes and not probabilities."


def _split_of(config: ConfigLike | None, own_splits: Mapping[str, SplitRows]) -> SplitRows:
    """Returns the split whose test rows are used: that of the config, or else of the first experiment."""
    if config is not None:
        recipe = make_recipe(config)
        resolved = resolve_config(recipe.config, recipe.base)
        source = steps.find_data(resolved, recipe.base)
        return SplitRows(resolved, source, steps.split(resolved, source))
    for split in own_splits.values():
        return split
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
    if hasattr(given, "sort_index") and set(given.index) == set(range(rows)):
        given = given.sort_index()  # a pandas Series that was reordered still has the index of test_rows()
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


class _JudgedRows:
    """The test rows that count in a comparison."""

    def __init__(self, common: CommonRows, user: str | None, group: str | None) -> None:
        columns = columns_by_name(SplitSummary.read(common.folder))
        self._user, self._group = (columns[name] if name else None for name in (user, group))
        self._scratch = common.folder.parent
        masks = np.split(common.is_new, partition_sizes(partitions(common.folder, "test")).cumsum()[:-1])
        self._pieces = list(counted_rows(common.folder, [*filter(None, [self._user, self._group])], masks))
        self.count = sum(len(table) for table, _ in self._pieces)

    def compare(self, task: Task, scores: Mapping[str, np.ndarray]) -> dict[str, ComparedModel]:
        """Measures each model's [test rows] scores. It returns nothing if the rows lack a class."""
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
            found[name] = ComparedModel(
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
