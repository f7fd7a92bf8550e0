"""The options of columns whose config does not mention them: automatic operators, and live features."""

from collections.abc import Sequence
from typing import TypeVar

from ctrflow.config.features import DenseOptions, FeaturesConfig, SequenceOptions
from ctrflow.data.values.columns import FEED_AGE, Column, since_names
from ctrflow.records import Settings

AGE_EDGES = (600.0, 3600.0, 4 * 3600.0, 86_400.0)  # the buckets of the feed's age, in seconds

Options = TypeVar("Options", bound=Settings)


def with_automatic_options(config: FeaturesConfig) -> FeaturesConfig:
    """Returns the config with buckets for dense columns, and counts and click rates for categorical ones.

    An option that the user has set stays as it is. With live counters, no column gets a count or a click rate
    of the whole training period, since those know a training row's future and the counters do not.
    """
    if not config.automatic:
        return config
    dense = {name: _unless_set(options, buckets="auto") for name, options in config.dense.items()}
    statistics = {} if config.live and config.live.counters else {"count": True, "target": True}
    categorical = {name: _unless_set(options, **statistics) for name, options in config.categorical.items()}
    return config.model_copy(update={"dense": dense, "categorical": categorical})


def with_live_columns(config: FeaturesConfig, columns: Sequence[Column]) -> FeaturesConfig:
    """Returns the config with the live ones among `columns` listed as dense features and sequences.

    Only the times get automatic buckets. Buckets of counts and rates slow training down, and gain nothing.
    """
    if not config.live:
        return config
    dense = config.dense | {c.name: DenseOptions() for c in columns if c.live and c.role == "dense"}
    if config.automatic:
        dense[FEED_AGE] = DenseOptions(buckets=AGE_EDGES)
        for counter in config.live.counters:
            dense |= dict.fromkeys(since_names(counter), DenseOptions(buckets="auto"))
    sequences = dict(config.sequences)
    for name, history in config.live.histories.items():
        shared = config.categorical.get(history.of)
        owner = (shared.vocabulary or history.of) if shared else None
        sequences[name] = SequenceOptions(vocabulary=owner, last=history.last)
    return config.model_copy(update={"dense": dense, "sequences": sequences})


def _unless_set(options: Options, **values: object) -> Options:
    return options.model_copy(update={k: v for k, v in values.items() if k not in options.model_fields_set})
