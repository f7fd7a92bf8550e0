"""Scoring several models on the same test rows, and finding the rows that are new to all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.gate.compatibility import lacking_constants, needed_columns, rows_for_both
from ctrflow.evaluation.gate.unseen import unseen_rows
from ctrflow.evaluation.scores import SplitScorer
from ctrflow.experiments.split_rows import SplitRows
from ctrflow.wording import counted


@dataclass(frozen=True)
class CommonRows:
    """Every model's scores of one split's test rows."""

    folder: Path  # the split, with every column that a model needs
    scores: dict[str, np.ndarray]  # [test rows, the model's tasks], by the model's name
    is_new: np.ndarray  # [test rows] bool: whether no model was trained or validated on the row
    notes: list[str]  # sentences for the user


def score_on_common_rows(
    split: SplitRows,
    bundles: Mapping[str, Bundle],
    own_splits: Mapping[str, SplitRows],
    has_outside_scores: bool,
) -> CommonRows:
    """Scores the test rows of `split` with each bundle. `own_splits` has the split of each experiment.

    An experiment with the same test rows scores its own copy of them, in which a user may have added or
    changed a column. Any other model reads the files of `split`, as a champion does in the gate.
    """
    data, notes, own_folders = split.summary(), list[str](), {}
    for name, bundle in bundles.items():
        if not data.main_task.has_target_of(task := bundle.manifest.data.main_task):
            raise InputError(
                f"{quote(name)} predicts {task.target}, but these rows have {data.main_task.target}."
            )
    for name, own in own_splits.items():
        if _have_same_test_rows(own, split):
            own_folders[name] = own.folder
        elif own.summary().fingerprint != data.fingerprint:
            raise InputError(
                f"{quote(name)} was fitted on other data, whose test rows have other labels, times or order.",
                "Give every fit the same rows in the same order. If its columns mean what they do here, "
                f"you may instead pass {name}.folder, which scores these rows as they are.",
            )
    others = {name: bundle for name, bundle in bundles.items() if name not in own_folders}
    common = _split_for(others, split)
    is_order_needed = has_outside_scores or any(folder != split.folder for folder in own_folders.values())
    if not _have_same_values(common, split.folder, data):
        if is_order_needed:
            raise InputError(
                f"Reading the columns of {' and '.join(map(quote, others))} changes which rows are test "
                "rows, so the other scores do not match them.",
                "Set data.id, or put the model with the most columns first.",
            )
        own_folders = {}  # those that had the rows of `split` now read `common` too
    scores, is_new = {}, np.ones(SplitSummary.read(common).rows["test"], bool)
    for name, bundle in bundles.items():
        rows = own_folders.get(name) or rows_for_both(bundle, split.source, common)
        is_new = _without_seen_rows(is_new, name, bundle, rows, notes)
        constants = {c.column: c for other in bundles.values() for c in lacking_constants(bundle, other)}
        for column, constant in constants.items():
            value = f"{quote(column.name)} set to {quote(constant.value)}"
            notes.append(f"{quote(name)} is scored with {value}, since another model has that as serve_as.")
        scorer = SplitScorer(bundle, rows, split.config.train.device, list(constants.values()))
        scores[name] = scorer.test_scores()
    return CommonRows(common, scores, is_new, notes)


def _have_same_test_rows(first: SplitRows, second: SplitRows) -> bool:
    """Returns whether two splits' test rows agree, one by one, in each label and time that both have."""
    ours, theirs = first.summary(), second.summary()
    pairs = [
        (task.label, theirs.tasks[n].label)
        for task in ours.tasks
        if (n := theirs.number_of(task)) is not None
    ]
    pairs += [(ours.time, theirs.time)] if ours.time and theirs.time else []
    return np.array_equal(
        _test_hashes(first.folder, [one for one, _ in pairs]),
        _test_hashes(second.folder, [one for _, one in pairs]),
    )


def _test_hashes(split: Path, columns: Sequence[Column]) -> np.ndarray:
    tables = read_part(split, "test", keys={column.key for column in columns})
    return np.concatenate([row_hashes(table, columns) for table in tables])


def _have_same_values(common: Path, split: Path, data: SplitSummary) -> bool:
    """Returns whether more columns have left the test rows as they were.

    More columns can move rows to quarantine, or tell apart rows that were copies.
    """
    raw = [column for column in data.columns if not column.live]
    return common == split or np.array_equal(_test_hashes(common, raw), _test_hashes(split, raw))


def _split_for(bundles: Mapping[str, Bundle], split: SplitRows) -> Path:
    """Returns the split's folder, or that of a new split of its files if a bundle needs more columns."""
    columns = split.summary().columns
    lacking = {column: name for name, one in bundles.items() for column in needed_columns(one) - set(columns)}
    try:
        return split_data(split.source, [*columns, *lacking]) if lacking else split.folder
    except InputError as error:
        names = " or ".join(map(quote, dict.fromkeys(lacking.values())))
        raise InputError(f"{names} cannot score these rows. {error}") from error


def _without_seen_rows(
    is_new: np.ndarray, name: str, bundle: Bundle, split: Path, notes: list[str]
) -> np.ndarray:
    """Returns `is_new` without the test rows of `split` that this model was trained or validated on."""
    left = is_new & np.concatenate(list(unseen_rows(bundle.folder, bundle.features.columns, split)()))
    if not left.any():
        raise InputError(
            f"{quote(name)} was trained or validated on these test rows, or on later ones.",
            "Put the model with the newest data first, so that its test rows are used.",
        )
    if seen := int(is_new.sum() - left.sum()):
        notes.append(
            f"{counted(seen, 'test row is', 'test rows are')} left out, which {quote(name)} may have learnt."
        )
    return np.asarray(left)
