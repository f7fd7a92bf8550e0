"""Reading a sample's labels, and guessing which values are clicks."""

from collections import Counter
from itertools import compress
from typing import NamedTuple

import numpy as np

from ctrflow.config.data import NULLS
from ctrflow.data.inference.sample import MAX_BAD_SHARE, Sample
from ctrflow.data.types.label import read_label
from ctrflow.data.types.number import parse_number
from ctrflow.data.values.cells import BadValue, text_of
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError, quote


class LabelGuess(NamedTuple):
    """A sample's label column, read as clicks."""

    clicks: np.ndarray  # 1, 0, or NaN for a row without a label
    positive: tuple[str, ...] | None  # the value for data.positive, if one is needed
    doubt: str  # what the user should check, if anything
    unread: str  # the values of the rows without a label, listed for a message
    bad_share: float  # of the rows, that have those values


def guess_label(sample: Sample, column: str, given_positive: list[str] | None) -> LabelGuess:
    """Reads one label, guessing which values are clicks unless those are given. May raise InputError."""
    file, may_be_empty = str(sample.first), column != sample.label
    try:
        texts = ["" if (text := text_of(value)) in NULLS else text for value in sample.columns[column]]
    except BadValue as bad:
        raise bad.about("a label").at(file, column=column) from None
    if not may_be_empty and (empty := texts.count("") / len(texts)) > MAX_BAD_SHARE:
        raise InputError(
            f"{empty:.0%} of the labels are empty.",
            "Write 0 for no click, or remove those rows.",
            file=file,
            column=column,
        )
    counts = Counter(filter(None, texts))
    positive, doubt = tuple(given_positive) if given_positive else None, ""
    if not given_positive and any(np.isnan(_read(text, None)) for text in counts):
        numbers = [parse_number(text) for text in counts]
        commonest = parse_number(counts.most_common(1)[0][0])
        if (
            commonest in (0, 1)
            and {0, 1} <= set(numbers)
            and all(n is not None and n >= 0 and n % 1 == 0 for n in numbers)
        ):
            positive, doubt = (">=1",), "check this: the label seems to count clicks"
        elif len(counts) == 2:
            positive, doubt = (counts.most_common()[1][0],), "check this: it is the rarer of the two values"

    read = {text: _read(text, positive) for text in ["", *counts]}
    clicks, holds = (
        np.array([read[text] for text in texts]),
        _listed([text for text, _ in counts.most_common()]),
    )
    is_bad = np.isnan(clicks) & np.array([bool(text) or not may_be_empty for text in texts])
    if is_bad.mean() > MAX_BAD_SHARE or len(np.unique(clicks[~np.isnan(clicks)])) < 2:
        fault = (
            "--positive does not tell clicks from other rows" if given_positive else "this is no binary label"
        )
        advice = "Name each value that is a click with its own --positive, or give a test such as '>=4'."
        if may_be_empty:  # --positive is the main label's
            advice = "Leave it out here, and add it to data.label and data.positive in the config."
        raise InputError(
            f"{fault}. It holds {holds}.", advice if len(counts) > 1 else "", file=file, column=column
        )
    unread = _listed(list(dict.fromkeys(compress(texts, is_bad))))
    return LabelGuess(clicks, positive, doubt, unread, float(is_bad.mean()))


def _read(text: str, positive: tuple[str, ...] | None) -> float:
    try:
        return float(read_label(Column(name="", role="label", positive=positive), text) == 1)
    except BadValue:
        return np.nan


def _listed(texts: list[str]) -> str:
    return ", ".join(quote(text, 20) for text in texts[:6]) + ", ..." * (len(texts) > 6)
