"""The operators that a column gets without being asked for."""

from typing import TypeVar

from ctrflow.config.features import FeaturesConfig
from ctrflow.records import Settings

Options = TypeVar("Options", bound=Settings)


def with_automatic_options(config: FeaturesConfig) -> FeaturesConfig:
    """Buckets for dense columns, and counts and click rates for categorical ones, unless the user chose."""
    if not config.automatic:
        return config
    dense = {name: _unless_set(options, buckets="auto") for name, options in config.dense.items()}
    categorical = {
        name: _unless_set(options, count=True, target=True) for name, options in config.categorical.items()
    }
    return config.model_copy(update={"dense": dense, "categorical": categorical})


def _unless_set(options: Options, **values: object) -> Options:
    return options.model_copy(update={k: v for k, v in values.items() if k not in options.model_fields_set})
