"""Guessing each column's role from a sample, with a reason that the user can check."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.config.data import NULLS
from ctrflow.config.features import MultiHotOptions, RoleName
from ctrflow.data.inference.bags import are_weighted, find_padding, find_separator, may_be_weighted
from ctrflow.data.inference.dates import Dates, calendar_parts, read_dates
from ctrflow.data.inference.outcomes import why_it_is_an_outcome
from ctrflow.data.inference.sample import Sample
from ctrflow.data.inference.signal import values_beat_order, why_it_leaks
from ctrflow.data.inference.vectors import read_vectors
from ctrflow.data.readers.decimals import Decimals
from ctrflow.data.storage.dictionaries import positions
from ctrflow.data.types.bag import read_bag
from ctrflow.data.types.id import read_id
from ctrflow.data.types.number import MAX_MAGNITUDE, parse_number
from ctrflow.data.values.cells import BadValue, text_of
from ctrflow.data.values.columns import Column
from ctrflow.errors import quote

FEW_VALUES = 24  # whole numbers with at most this many values are categories
_ID_WORDS = (
    "id ids uid uuid key code type kind category cat cate class group segment zip postcode user item ad "
    "adgroup campaign creative advertiser publisher site app device movie product sku brand shop store "
    "customer city country region channel ip os slot placement film video song track album artist "
    "article post author book game listing merchant seller"
)
_AMOUNT_WORDS = (
    "age amount avg count cnt cost days depth distance duration gain height hours income len length loss "
    "max mean min minutes n num price quantity qty rate ratio score seconds size sum total views clicks "
    "visits weight width year years"
)
# A name that ends in one of these words holds ids even if they look like fractions, as version 2.10 does.
_LAST_WORDS_OF_IDS = {"id", "uid", "uuid", "code", "sku", "version", "ver"}
_ANALYTICS_ID = re.compile(r"\d{5,10}\.1\d{9}")  # Google Analytics joins a random number and a time
_NO_CALENDAR = "it holds times, but of too few days or hours to learn hours or weekdays from"
_NULL_SPELLINGS = {
    "?",
    # One to three hyphens, en or em dashes, minus signs and the like.
    *(dash * n for dash in "-\u2010\u2011\u2012\u2013\u2014\u2015\u2212\ufe63\uff0d" for n in (1, 2, 3)),
    ".",
    "missing",
    "unknown",
    "(null)",
    "nil",
    "#value!",
    "#div/0!",
    "inf",
    "-inf",
}


@dataclass(frozen=True)
class Guess:
    """What one column seems to be."""

    role: RoleName | None  # None leaves the column out
    why: str  # the comment in the drafted config
    options: dict[str, Any] = field(default_factory=dict)  # the feature's options in the config
    dates: Dates | None = None  # set if the column holds times
    nulls: frozenset[str] = frozenset()  # spellings of null to add to data.nulls
    ids: frozenset[str] = frozenset()  # the distinct ids in the sample
    is_leak: bool = False  # whether it is left out because it gives the label away


def words_of(name: str) -> set[str]:
    """Returns the lower-case words of a column's name. A name such as userid also gives "id"."""
    words = set(_split_words(name))
    stems = {word[:-2] for word in words if word.endswith("id")} & set(_ID_WORDS.split())  # as in userid
    return words | {"id"} if stems else words


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _is_named_as_id(name: str) -> bool:
    """Returns whether a name is that of an id or a version, and not of an amount such as ctr_by_item_id."""
    words = _split_words(name)
    is_amount = not {"by", "per", "ctr", "cvr", *_AMOUNT_WORDS.split()}.isdisjoint(words)
    return bool(words) and not is_amount and not _LAST_WORDS_OF_IDS.isdisjoint(words_of(words[-1]))


def guess_role(
    name: str, values: list[Any], labels: np.ndarray, sample: Sample, decimal: str | None
) -> Guess:
    """Guesses the role of the column with these sampled `values`. `labels` has a 0 or 1 for each value.

    `decimal` is the decimal mark, if the user has named one.
    """
    if (vectors := read_vectors(name, values)) is not None:
        return _vector(vectors, labels)
    try:
        if any(isinstance(value, list) for value in values):
            return _bag(name, values, "|", labels)
        texts = [None if (text := text_of(value)) in NULLS else text or None for value in values]
        guess = _from_texts(name, texts, labels, sample, decimal)
        if (
            guess.ids
            and all(re.fullmatch("[A-Z]{2,4}", text) for text in guess.ids)
            and "NA" in map(text_of, values)
        ):
            return replace(
                guess, why=f'{guess.why}; check this: "NA" is null unless data.nulls leaves it out'
            )
        return guess
    except BadValue as bad:
        return Guess(None, f"one of its values {bad.fault}")


def _from_texts(
    name: str, texts: list[str | None], labels: np.ndarray, sample: Sample, decimal: str | None
) -> Guess:
    counts: Counter[Any] = Counter(texts)
    if len(counts) == 1:
        return Guess(None, f"it is always {'empty' if texts[0] is None else quote(texts[0], 30)}")
    words, known = words_of(name), len(texts) - counts.pop(None, 0)
    numbers, nulls = _as_numbers(name, texts, counts, sample, decimal)
    groups = positions(pa.array(texts, pa.string()).dictionary_encode())
    is_set = np.array([text is not None for text in texts])
    if is_set.all():
        is_set = groups != np.bincount(groups).argmax()
    leak = why_it_leaks(groups, numbers, is_set, labels)
    if leak := leak or why_it_is_an_outcome(name, words, filter(None, counts), numbers, labels):
        return Guess(None, leak, is_leak=True)

    if dates := read_dates(name, words, texts, numbers):
        parts = calendar_parts(dates)
        options = {"parts": parts} | ({"time_format": dates.time_format} if dates.time_format else {})
        why = dates.doubt or (f"times, for their {' and '.join(parts)}" if parts else _NO_CALENDAR)
        return Guess("times" if parts else None, why, options, dates)
    if numbers is None and (separator := find_separator(counts)):
        return _bag(name, texts, separator, labels)
    # A small sample of many users has few repeats too, so only a sample of everything may have any.
    is_unique = known >= 50 and len(counts) >= known * (0.98 if sample.rows == sample.rows_read else 0.9999)
    if _is_named_as_id(name) or all(map(_ANALYTICS_ID.fullmatch, counts)):
        numbers = None if numbers is None or np.nansum(numbers % 1) else numbers  # these are no fractions
    elif numbers is None and len(counts) > FEW_VALUES and (example := _example_among_numbers(counts)):
        return Guess(
            None, f"it holds numbers among other text, such as {quote(example, 24)}. Clean it to use it"
        )
    if numbers is not None:
        is_id, why = _is_id(name, words, counts, numbers, groups, labels)
        if not is_id:
            return Guess("dense", why + _null_note(np.isnan(numbers).mean()), nulls=nulls)
        why = f"{len(counts):,} whole numbers, {why}"
    else:
        commonest = quote(counts.most_common(1)[0][0], 24)
        why = f"{len(counts):,} values, such as {commonest}" if len(counts) > 1 else f"only {commonest}"
    if is_unique:
        return Guess(None, "hardly any value comes twice, as in a row id")
    ids = frozenset(filter(None, (read_id(Column(name=name, role="categorical"), text) for text in counts)))
    return Guess("categorical", why + _null_note(1 - known / len(texts)), ids=ids)


def _as_numbers(
    name: str, texts: list[str | None], counts: Counter[Any], sample: Sample, decimal: str | None
) -> tuple[np.ndarray | None, frozenset[str]]:
    """Returns the column's numbers, or None if it is not numeric, and its texts that seem to mean null."""
    distinct = plain = list(counts)
    if (
        sample.separator
        and sum(re.fullmatch(r"[+-]?\d[\d.\s']*(,\d+)?|[\d,]+\.\d+", t) is None for t in plain) <= 5
    ):
        cells = {name: pa.array(distinct, pa.string())}
        rows = np.zeros(len(distinct), np.int64)
        plain = Decimals(sample.first, sample.separator, decimal).rewrite(cells, rows)[name].to_pylist()
    parsed = dict(zip(distinct, map(parse_number, plain), strict=True))
    odd = [text for text, number in parsed.items() if number is None or not abs(number) <= MAX_MAGNITUDE]
    unexplained = sum(counts[text] for text in odd if text.lower() not in _NULL_SPELLINGS)
    are_words = all(text.lower() in ("true", "false") for text in distinct)
    if are_words or len(odd) > 5 or len(odd) >= len(distinct) - len(odd) or unexplained > 0.01 * len(texts):
        return None, frozenset()
    parsed |= dict.fromkeys([None, *odd])
    return np.array([parsed[text] for text in texts], float), frozenset(odd)


def _is_id(
    name: str,
    words: set[str],
    counts: Counter[Any],
    numbers: np.ndarray,
    groups: np.ndarray,
    labels: np.ndarray,
) -> tuple[bool, str]:
    """Returns whether a numeric column holds ids and not amounts, and the reason."""
    known = numbers[~np.isnan(numbers)]
    amount = False, f"from {known.min():,.10g} to {known.max():,.10g}"
    if known.min() in (-99, -999, -9999) and known[known > known.min()].min(initial=0) >= 0:
        amount = False, f"{amount[1]}; check this: if {known.min():.0f} means null, add it to data.nulls"
    if (known % 1).any():
        return amount
    if any(re.match(r"0\d", text) for text in counts):
        return True, "with leading zeros"
    if len(known) > FEW_VALUES and (np.diff(known) > 0).all():
        return True, "which rise from row to row"
    if "id" in words or _is_named_as_id(name) or re.fullmatch(r"C\d+", name):
        return True, "ids by the column's name"
    if words & set(_AMOUNT_WORDS.split()) or re.fullmatch(r"I\d+", name):
        return amount
    if set(_split_words(name)[-1:]) & set(_ID_WORDS.split()):  # user, but not user_followers
        return True, "ids by the column's name"
    distinct = np.unique(known)
    if len(distinct) <= FEW_VALUES:
        return True, "few enough to be categories"
    if np.abs(known).max() >= 1e13:
        return True, "too large to be amounts"
    # An item's price tells of its clicks as its id does. But ids that thin out start with their commonest.
    thins_out = np.median(distinct) - distinct[0] < (distinct[-1] - distinct[0]) / 4
    if thins_out and np.unique(known, return_counts=True)[1].argmax() >= 5:
        return amount
    if (verdict := values_beat_order(groups, numbers, labels)) is not None:
        return (True, "whose click rates do not follow their size") if verdict else amount
    # Ids fill their range evenly. Amounts thin out towards one end or both.
    quartiles = (np.quantile(known, [0.25, 0.5, 0.75]) - distinct[0]) / (distinct[-1] - distinct[0])
    is_even = np.abs(quartiles - [0.25, 0.5, 0.75]).max() < 0.08
    return (True, "spread as evenly as ids") if is_even else amount


def _example_among_numbers(counts: Counter[Any]) -> str | None:
    """Returns a value that is no number, if most of the column's values are fractions or have a unit."""
    amount = r"[$\u20ac\xa3\xa5] ?-?[\d,.]+|-?[\d,.]+ ?[$\u20ac\xa3%]|-?[\d,.]+ [A-Za-z]{1,3}|-?\d+\.\d+"
    if 2 * sum(re.fullmatch(amount, text) is not None for text in counts) < len(counts):
        return None
    return next((text for text in counts if parse_number(text) is None), None)


def _bag(name: str, values: list[Any], separator: str, labels: np.ndarray) -> Guess:
    column = Column(name=name, role="multi_hot", separator=separator)
    bags = [read_bag(column, value) for value in values]
    if (padding := find_padding(bags)) is not None:
        bags = [[item for item in bag if item != str(padding)] for bag in bags]
    ids = frozenset(item for bag in bags for item in bag)
    if len(set(map(tuple, bags))) == 1:
        return Guess(None, "it is always the same list")
    if are_weighted(ids):
        example = quote(min(ids), 24)
        return Guess(
            None, f"its ids have weights, as in {example}, which are not read. Remove them to use it"
        )
    if sum(re.fullmatch(r"-?\d+\.\d+(e-?\d+)?", item) is not None for item in ids) > len(ids) / 2:
        return Guess(None, "it holds lists of fractions that differ in length, so neither ids nor vectors")
    lengths = np.array([len(bag) for bag in bags])
    groups = positions(pa.array(["\x1f".join(bag) for bag in bags]).dictionary_encode())
    if leak := why_it_leaks(groups, lengths.astype(float), lengths > 0, labels):
        return Guess(None, leak, is_leak=True)
    why = f"bags of up to {lengths.max():,} of {len(ids):,} ids"
    if padding is not None:
        why += f", padded with {padding}"
    if may_be_weighted(ids):
        why += f"; check this: weights are not read, so all of {quote(min(ids), 24)} is one id"
    options = MultiHotOptions(separator=separator, padding=padding).model_dump(exclude_defaults=True)
    return Guess("multi_hot", why, options, ids=ids)


def _vector(vectors: list[np.ndarray | None], labels: np.ndarray) -> Guess:
    groups = positions(
        pa.array([None if one is None else one.tobytes() for one in vectors]).dictionary_encode()
    )
    if (groups == groups[0]).all():
        return Guess(None, "it is always the same vector")
    norms = np.array([np.nan if one is None else np.linalg.norm(np.nan_to_num(one)) for one in vectors])
    if leak := why_it_leaks(groups, norms, ~np.isnan(norms), labels):
        return Guess(None, leak, is_leak=True)
    length = next(len(one) for one in vectors if one is not None)
    return Guess(
        "vectors", f"lists of {length:,} numbers{_null_note(np.isnan(norms).mean())}", {"length": length}
    )


def _null_note(share: float) -> str:
    return f"; {share:.0%} null" if share >= 0.005 else ""
