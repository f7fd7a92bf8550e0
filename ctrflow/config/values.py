"""The kinds of value that several sections of the config take."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from ctrflow.errors import quote
from ctrflow.records import Settings

Text = Annotated[str, Field(min_length=1)]

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_UNITS = {
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hours?",
    "d": "d|days?",
    "w": "w|weeks?",
}


def listed(values: Any) -> Any:
    """Lets a config give one name, or null, where a list of names is expected."""
    return () if values is None else [values] if isinstance(values, str) else values


Values = Annotated[tuple[Text, ...], Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(listed)]


class Duration(Settings):
    """A length of time, which a config writes as 90s, 30min, 6h, 1d or 2w."""

    seconds: PositiveFloat

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, text: Any) -> Any:
        if isinstance(text, dict | Duration):
            return text
        for unit, spellings in _UNITS.items():
            if match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?(?:{spellings})", str(text).strip()):
                return {"seconds": float(match[1]) * _SECONDS[unit]}
        raise ValueError(f"{quote(text)} is not a duration, such as 90s, 30min, 6h, 1d or 2w")

    def __str__(self) -> str:
        """Returns the duration as a config would write it, in the largest unit that is whole, up to days."""
        unit = next((unit for unit in ("d", "h", "min") if self.seconds % _SECONDS[unit] == 0), "s")
        return f"{self.seconds / _SECONDS[unit]:.15g}{unit}"
