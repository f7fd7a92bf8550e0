"""The details of an item in a live history: its age and its labels, packed into one whole number.

The details travel as a second bag beside the history's ids, so shards, requests and both back ends carry them
as they carry any codes. A code is `age step + AGE_STEPS * label bits`, where bit n is the nth label.
"""

from ctrflow.config.live import HistoryConfig

# An age's step is STEPS_PER_DOUBLING * log2(1 + seconds), rounded. The last step is over a century.
AGE_STEPS, STEPS_PER_DOUBLING = 128, 4
FIRST_ID = 2  # a model gets each code plus this, as it gets all codes, since the lower ids are reserved
MAX_ITEM_LABELS = 8  # an item has only the first of a config's labels, since each doubles the number of codes


def details_name(history: str) -> str:
    """Returns the name of the live column that holds a history's details."""
    return f"details({history})"


def item_labels(history: HistoryConfig, labels: int) -> int:
    """Returns how many of a config's `labels` the items of a history have. With `where`, they have none."""
    return 0 if history.where else min(labels, MAX_ITEM_LABELS)
