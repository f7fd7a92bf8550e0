"""Deciding which files hold copied rows, and which hold rows that are merely equal by chance.

Many logs repeat rows by nature: the same user sees the same item again. Chance repeats rows within a file as
readily as between two files, and gives each repeat a label of its own. Copies do neither. So two files
*overlap* if they share many more rows than their own repeats explain, and if the labels of those rows agree.

A table moves its rows from file to file, so its parts overlap the files that are gone without such evidence.
With `data.id`, no rows are equal by chance, and every repeat is a copy.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ctrflow.data.dedup.compared_files import ComparedFiles
from ctrflow.data.dedup.pair_counts import FilePairs, PairCounter, PairCounts
from ctrflow.data.dedup.repeat_counts import COPY_FACTORS, RepeatCounts
from ctrflow.data.dedup.runs import CLICK, NON_CLICK, Runs
from ctrflow.errors import InputError
from ctrflow.threads import in_threads

DEVIATIONS = 4  # standard deviations by which a count must exceed what chance would give
MIN_AGREEMENT = 0.8  # the least share of labels that must agree between rows that are taken for copies
CLEAR_SHARE = 0.9  # a share of copies, or of agreeing labels, that leaves little to chance
NEARLY_ALL = 0.98
# If no file repeats a row, and the files have MIN_UNIQUE_ROWS on average, then chance explains no more than
# MAX_CHANCE_MATCHES shared rows.
MIN_UNIQUE_ROWS, MAX_CHANCE_MATCHES = 100, 2
MIN_CLASS_ROWS = 10  # fewer clicks, or fewer non-clicks, cannot show whether labels are related
MAX_AMBIGUOUS_SHARE = 0.02  # of a file's rows, for which it may stay unknown whether they are copies
MISSING_CLASS_SHARE = 0.2  # copied rows lack a class if they have less than this much of its usual share


class Overlaps(NamedTuple):
    """Where the copies are."""

    pairs: FilePairs  # the later file of each holds copies of some of the earlier file's rows
    chance_free_pairs: FilePairs  # those of `pairs` in which hardly any row is equal by chance
    copy_factors: np.ndarray  # [files]: how many times over a file holds the rows that it copies from itself
    is_by_id: bool  # whether data.id tells the rows apart


class _Evidence(NamedTuple):
    pairs: FilePairs  # every pair of files that share an identity
    between: PairCounts  # for each of those pairs
    within: RepeatCounts  # for each file


class _ChanceTest(NamedTuple):
    """How each pair's count of balanced identities compares with chance. Each array is [pairs]."""

    copied_share: np.ndarray  # the share of the count that chance does not explain
    is_significant: np.ndarray  # whether the count is too high for chance
    is_certain: np.ndarray  # whether it is too high by twice as many deviations


def overlaps_by_id(buckets: Iterable[Runs], files: ComparedFiles) -> Overlaps:
    """Finds the overlaps of rows that have a `data.id`. Raises InputError if the ids are not unique."""
    pairs, between, within = _count(buckets, len(files))
    is_unrelated = (between.label_agreement < MIN_AGREEMENT) & _has_both_classes(between)
    for earlier, later in pairs.where(is_unrelated):
        if later >= files.first_current and not files.is_gone[earlier]:
            raise InputError(
                f"{files.places[later]} has many of the ids in {files.places[earlier]}, but with unrelated "
                "labels, so data.id does not make a row unique.",
                "Add a column to it, such as the time, or leave it out.",
            )
    return Overlaps(pairs, pairs, copy_factors=1 + within.has_repeats, is_by_id=True)


def overlaps_by_evidence(buckets: Iterable[Runs], files: ComparedFiles, originals: np.ndarray) -> Overlaps:
    """Finds the overlaps of rows that may be equal by chance. `originals` come from `known_originals`.

    Raises InputError for an overlap in which leaving out the equal rows would change the click rate.
    """
    evidence = _count(buckets, len(files))
    pairs, chance = evidence.pairs, _test_against_chance(evidence)
    labels_agree = evidence.between.label_agreement >= MIN_AGREEMENT * chance.copied_share
    is_moved = files.is_gone[pairs.earlier] & files.in_table[pairs.later]  # which needs no evidence
    is_overlap = chance.is_significant & labels_agree & ~is_moved
    is_ambiguous = is_overlap & _has_ambiguous_rows(evidence, is_overlap)
    lacks_a_class = is_overlap & _lacks_a_class(evidence)
    copy_factors, is_ambiguous_file = _copy_factors(evidence.within)

    is_refusable = (pairs.later >= files.first_current) & (originals[pairs.later] != pairs.earlier)
    for earlier, later in pairs.where(is_refusable & is_ambiguous & chance.is_certain):
        raise _ambiguity_error(files.places[later], f"some rows of {files.places[earlier]}")
    # Without times, a new row may be equal to one that was deleted, and would be taken for it.
    for _, later in pairs.where(is_moved & _has_ambiguous_rows(evidence, is_moved) & (not files.has_times)):
        raise InputError(
            f"{files.places[later]} has lost some trained rows, and so many of its rows are equal by chance "
            "that new rows cannot be told from those.",
            "Set data.id or data.time, or train on all rows with `ctrflow run`.",
        )
    for number in range(files.first_current, len(files)):
        if is_ambiguous_file[number]:
            raise _ambiguity_error(files.places[number], "some of its own rows")
    # If the earlier file is gone, the later one is its repair, and all of its rows are learnt again.
    for earlier, later in pairs.where(is_refusable & lacks_a_class & ~files.is_gone[pairs.earlier]):
        raise InputError(
            f"{files.places[later]} repeats the rows of {files.places[earlier]} that have one label, but not "
            "the others, as if a column had changed with the label.",
            "Remove one of the files, or set data.id.",
        )

    is_overlap = is_overlap & ~is_ambiguous & ~lacks_a_class | is_moved
    is_chance_free = is_overlap & (chance.copied_share >= CLEAR_SHARE) | is_moved
    return Overlaps(pairs.where(is_overlap), pairs.where(is_chance_free), copy_factors, is_by_id=False)


def certain_overlaps(runs: Runs, files: int) -> FilePairs:
    """Returns the pairs of files that overlap beyond doubt, in both their clicks and their non-clicks."""
    evidence = _count([runs], files)
    labels_agree = _has_both_classes(evidence.between) & (evidence.between.label_agreement >= CLEAR_SHARE)
    return evidence.pairs.where(_test_against_chance(evidence).is_certain & labels_agree)


def _count(buckets: Iterable[Runs], files: int) -> _Evidence:
    between, within = PairCounter(files), RepeatCounts(files)

    def of_bucket(runs: Runs) -> tuple[Runs, RepeatCounts]:
        (repeats := RepeatCounts(files)).add(runs)
        return runs.shared(), repeats

    for shared, repeats in in_threads(of_bucket, buckets):
        between.add(shared)
        within.merge(repeats)
    return _Evidence(between.pairs, between.counts, within)


def _has_both_classes(between: PairCounts) -> np.ndarray:
    return np.asarray(between.comparable_labels.min(axis=0) >= MIN_CLASS_ROWS)


def _test_against_chance(evidence: _Evidence) -> _ChanceTest:
    """Tests whether two files have more balanced identities than two independent samples would.

    Between independent samples, the rows of an identity fall to either file as tossed coins do. An even
    outcome, such as 1:1, is then at most twice as likely as the geometric mean of the two outcomes beside it,
    2:0 and 0:2. That holds for files of any size, and drift between the files only makes even outcomes rarer.
    """
    pairs, between, within = evidence
    # PairCounts lacks the outcomes of 2:0, which are the runs of two rows in only one of the files.
    doubles = within.runs_by_size[:, 2]
    two_more_in_earlier = between.two_more_in_earlier + doubles[pairs.earlier] - between.doubles_in_earlier
    two_more_in_later = between.two_more_in_later + doubles[pairs.later] - between.doubles_in_later
    by_chance = 2 * np.sqrt(two_more_in_earlier * two_more_in_later)
    copied_share = 1 - by_chance / np.maximum(between.balanced, 1)

    # One is added to each count, so that a count of 0 does not rule chance out.
    expected = 2 * np.sqrt((two_more_in_earlier + 1) * (two_more_in_later + 1))
    deviations = (between.balanced - expected) / np.sqrt(
        expected + two_more_in_earlier + two_more_in_later + 2
    )
    rows_are_unique = not within.has_repeats.any() and within.rows.sum() >= MIN_UNIQUE_ROWS * pairs.files
    is_significant = between.balanced > MAX_CHANCE_MATCHES if rows_are_unique else deviations > DEVIATIONS
    return _ChanceTest(copied_share, is_significant, is_certain=deviations > 2 * DEVIATIONS)


def _has_ambiguous_rows(evidence: _Evidence, is_overlap: np.ndarray) -> np.ndarray:
    """Returns [pairs]: whether too many of the shared rows could be either copies or chance repeats.

    Equal rows are matched by their counts. That is right if one file holds all of the other, and otherwise
    only as far as the two files have no further repeats in common.
    """
    pairs, between, within = evidence
    earlier_rows, later_rows = within.rows[pairs.earlier], within.rows[pairs.later]
    wholly_copied_files = pairs.later[is_overlap & (between.paired_rows >= NEARLY_ALL * later_rows)]
    is_contained = np.isin(pairs.later, wholly_copied_files) | (
        between.paired_rows >= NEARLY_ALL * earlier_rows
    )
    allowed = MAX_AMBIGUOUS_SHARE * np.minimum(earlier_rows, later_rows)
    return np.asarray((between.unbalanced_paired_rows > allowed) & ~is_contained)


def _lacks_a_class(evidence: _Evidence) -> np.ndarray:
    """Returns [pairs]: whether the shared rows are nearly all clicks, or nearly all non-clicks.

    That happens when a column was rewritten in the clicked rows only, so that those have new identities.
    """
    pairs, between, within = evidence
    shared = np.array([between.later_non_clicks, between.later_clicks])  # [2, pairs]
    class_shares = within.rows_by_label[pairs.later][:, [NON_CLICK, CLICK]].T / within.rows[pairs.later]
    expected = class_shares * shared.sum(axis=0)
    is_missing = (shared < MISSING_CLASS_SHARE * expected) & (expected >= 3 * MIN_CLASS_ROWS)
    return np.asarray(is_missing.any(axis=0))


def _copy_factors(within: RepeatCounts) -> tuple[np.ndarray, np.ndarray]:
    """Returns each file's copy factor, and whether its copies cannot be told from its chance repeats."""
    # A file may hold all of its rows several times over. Many rows must then be unique but for their copies,
    # because a short cycle of rows divides evenly too.
    divides_evenly = within.divisible_rows >= NEARLY_ALL * within.rows[:, None]
    has_unique_rows = within.runs_by_size[:, COPY_FACTORS] >= MIN_UNIQUE_ROWS
    factors = np.where(divides_evenly & has_unique_rows, COPY_FACTORS, 1).max(axis=1)

    # Or a part of a file may be doubled. Chance gives a mixture of Poisson counts, and in any such mixture
    # `doubles ** 2 <= 1.5 * singles * triples`.
    sizes = within.runs_by_size
    singles, doubles, triples = sizes[:, 1] + 1, sizes[:, 2], sizes[:, 3] + 1
    by_chance = np.sqrt(1.5 * singles * triples)
    most_by_chance = by_chance + DEVIATIONS * np.sqrt(by_chance + 1.5 * (singles + triples) / 4)
    no_click, one_click, two_clicks = within.doubles_by_clicks.T
    agreeing = np.minimum(no_click, two_clicks)
    labels_agree = agreeing > MIN_AGREEMENT * (agreeing + one_click / 2)
    is_partly_doubled = (factors == 1) & (doubles > most_by_chance) & labels_agree

    is_ambiguous = is_partly_doubled & (within.rows_in_odd_runs > MAX_AMBIGUOUS_SHARE * within.rows)
    return np.where(is_partly_doubled & ~is_ambiguous, 2, factors), is_ambiguous


def _ambiguity_error(place: str, copied: str) -> InputError:
    return InputError(
        f"{place} holds copies of {copied}, but so many rows also repeat by chance that the copies cannot be "
        "told from them.",
        "Set data.id or a fine data.time, or export the log without the overlap.",
    )
