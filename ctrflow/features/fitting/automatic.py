"""The operators that `features.automatic` adds to columns whose config does not mention them."""

from typing import TypeVar

from ctrflow.config.features import FeaturesConfig
from ctrflow.records import Settings

Options = TypeVar("Options", bound=Settings)


def with_automatic_options(config: FeaturesConfig) -> FeaturesConfig:
    """Returns the config with buckets for dense columns, and counts and click rates for categorical ones.

    An option that the user has set stays as it is.
    """
    if not config.automatic:
        return config
    dense = {name: _unless_set(options, buckets="auto") for name, options in config.dense.items()}
    categorical = {
        name: _unless_set(options, count=True, target=True) for name, options in config.categorical.items()
    }
    return config.model_copy(update={"dense": dense, "categorical": categorical})


def _unless_set(options: Options, **values: object) -> Options:
    return options.model_copy(update={k: v for k, v in values.items() if k not in options.model_fields_set})
