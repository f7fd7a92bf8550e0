"""The work of `ctrflow erase`, and the live state's line in `ctrflow status`."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from ctrflow.config.loading import load_config
from ctrflow.config.schema import Config
from ctrflow.data.values.columns import fold
from ctrflow.errors import InputError, quote, suggest
from ctrflow.features.live.definitions import Definitions
from ctrflow.records import Record
from ctrflow.registry.entries import ModelReader
from ctrflow.registry.reference import NoSuchModel, read_model
from ctrflow.serving.live.erasing import erase_keys
from ctrflow.serving.live.store import StoreDown, open_store
from ctrflow.wording import counted, length_of_time


class LiveStatus(Record):
    """How fresh the champion's live features are."""

    newest: datetime  # the time of the newest row in the champion's bundle or in the store
    age_seconds: float
    store: str
    store_error: str | None  # why the store cannot be read, if it cannot

    def __str__(self) -> str:
        age = f"{length_of_time(self.age_seconds)} old"
        newest = f"the newest event is of {self.newest:%Y-%m-%d %H:%M:%S} UTC"
        return f"Live features are {age}: {newest}. {self.store_error or f'The store is {self.store}.'}"


def live_status(model: ModelReader, champion: int) -> LiveStatus | None:
    """Returns the age of a champion's live features, or None if it has none."""
    if not (recorded := model.live(champion)):
        return None
    store, newest, error = open_store(model.name, recorded.store), recorded.newest, None
    try:
        newest = max(newest, store.marks().newest)
    except StoreDown as down:
        error = str(down)
    moment, age = datetime.fromtimestamp(newest, UTC), max(time.time() - newest, 0)
    return LiveStatus(newest=moment, age_seconds=age, store=str(store), store_error=error)


def erase(path: Path, column: str, values: Sequence[str]) -> str:
    """Erases the keys with these values in `column`, for the config at `path`. Returns what was done."""
    config, definitions = load_live_config(path)
    if not (key := next((key for key in definitions.keys if fold(key.name) == fold(column)), None)):
        hint = suggest(column, definitions.config.key_names, "Its keys are")
        raise InputError(f"No counter or history of {path} is keyed by {quote(column)}. {hint}")
    trained_until = 0.0
    with suppress(NoSuchModel), read_model(config.name) as model:
        if (champion := model.alias()) and (live := model.live(champion)):
            trained_until = live.newest
    deleted = erase_keys(open_store(config.name, config.serving.store), key, values, trained_until)
    return (
        f"Erased {counted(len(set(values)), 'value')} of {key.name} from the live features, and "
        f"{counted(deleted, 'event')} from the store. The log files and the registered bundles are unchanged."
    )


def load_live_config(path: Path) -> tuple[Config, Definitions]:
    """Returns the config in a file, with its live features. A config without any raises an InputError."""
    config = load_config(path)
    if not (definitions := Definitions.of(config.features, config.data)):
        raise InputError(f"{path} has no features.live, so its model has no store of events.")
    return config, definitions
