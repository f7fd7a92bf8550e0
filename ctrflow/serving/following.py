"""Keeping the served model in step with its alias."""

import logging
import threading
from typing import NamedTuple

from ctrflow.bundle.scoring import Bundle
from ctrflow.registry.reference import Location, locate

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0


class Served(NamedTuple):
    bundle: Bundle
    location: Location


class Follower:
    """`current` is replaced whole, so a request that reads it once sees one version throughout."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._last_failure = ""
        self.current = _load(locate(model))

    def refresh(self) -> None:
        """Whatever goes wrong, the last good model keeps serving."""
        try:
            if (location := locate(self._model)) != self.current.location:
                self.current = _load(location)
                log.info("Now serving version %s", location.version)
            self._last_failure = ""
        except Exception as error:
            if str(error) != self._last_failure:
                log.warning("Still serving version %s: %s", self.current.location.version, error)
            self._last_failure = str(error)

    def follow(self, stop: threading.Event) -> None:
        while self.current.location.can_move and not stop.wait(POLL_SECONDS):
            self.refresh()


def _load(location: Location) -> Served:
    bundle = Bundle(location.folder)
    bundle.predict([{column.name: None for column in bundle._columns}])  # compile before the first request
    return Served(bundle, location)
