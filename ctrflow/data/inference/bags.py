"""Telling whether a column holds bags of ids, and how they are separated, padded and weighted."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ctrflow.data.types.bag import WRITTEN_LIST

PADDINGS = (-1, 0)
MIN_DISTINCT = 25  # with fewer distinct texts, a column that holds commas or spaces is taken for categories
_WEIGHTED = re.compile(r"([^:]+):(-?\d*\.?\d+(?:[eE][+-]?\d+)?)")  # an id and its weight, as in 17:0.25


def find_separator(counts: Counter[str]) -> str | None:
    """Returns the separator between a bag's ids, or None if the texts are not bags.

    `counts` has the number of rows of each text.
    """
    if _are_printed_lists(counts):
        return "|"  # the default, since a printed list needs none
    for separator in "|^;, ":
        if sum(count for text, count in counts.items() if separator in text) < 0.05 * counts.total():
            continue
        if separator in "|^":
            return separator
        bags = [[item.strip().removesuffix(".0") for item in text.split(separator)] for text in counts]
        ids = {item for bag in bags for item in bag}
        if are_weighted(ids):
            return separator
        # Names and places hold commas and spaces too, but their words are hardly fewer than they are.
        recurs = 2 * len(ids) < sum(map(len, bags))
        varies = len(set(map(len, bags))) > 2 and recurs
        if len(counts) >= MIN_DISTINCT and (varies or find_padding(bags) is not None):
            return separator
    return None


def find_padding(bags: Sequence[Sequence[str]]) -> int | None:
    """Returns the id that only fills the bags up, or None if they are not padded.

    Padding stands at the same end of every bag that has it, and often more than once. A real id 0 comes
    first in sorted bags too, but only once.
    """
    for padding in PADDINGS:
        text = str(padding)
        padded = [(bag, count) for bag in bags if (count := bag.count(text))]
        is_at_an_end = all(set(bag[:count]) == {text} for bag, count in padded) or all(
            set(bag[-count:]) == {text} for bag, count in padded
        )
        repeats = sum(count > 1 for _, count in padded) > 0.01 * len(padded)
        # Flags such as 1,1,0,0 have too few other values to be ids.
        if is_at_an_end and repeats and len({item for bag in bags for item in bag}) > 3:
            return padding
    return None


def are_weighted(ids: Collection[str]) -> bool:
    """Returns whether a bag's distinct items are ids with weights or counts, as 17:0.25 and shoes:3 are.

    In brand:17 the number is the id. Such items have few distinct names, and only whole numbers.
    """
    pairs = [match.groups() for item in ids if (match := _WEIGHTED.fullmatch(item))]
    if len(pairs) < max(0.9 * len(ids), MIN_DISTINCT):
        return False
    names, numbers = map(set, zip(*pairs, strict=True))
    return len(names) > len(numbers) or any("." in number for number in numbers)


def may_be_weighted(ids: Collection[str]) -> bool:
    """Returns whether most of a bag's distinct items end in a colon and a number."""
    return 2 * sum(_WEIGHTED.fullmatch(item) is not None for item in ids) > len(ids)


def _are_printed_lists(texts: Collection[str]) -> bool:
    """Returns whether the texts are lists in brackets, and not names such as [not set] or JSON objects."""
    if all(text[0] + text[-1] == "[]" for text in texts):
        if any("," in text for text in texts) or all(map(WRITTEN_LIST.fullmatch, texts)):
            return True
    elif not all(text[0] + text[-1] == "{}" and ":" not in text for text in texts):
        return False
    return len(texts) >= MIN_DISTINCT and any("," in text or " " in text for text in texts)
