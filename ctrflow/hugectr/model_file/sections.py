"""What every object in the file has in common: each of its keys is used, noted as unused, or refused."""

from typing import Any, ClassVar, TypeVar

from pydantic import ValidationError, ValidationInfo, model_validator

from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

# Why a key has no effect.
DATA = "the config's data section says what is read"
SIZES = "tables are sized by the fitted vocabularies"
DEVICES = "ctrflow places and tunes the work itself"


class Notes:
    """Where ctrflow departs from the file."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._unused: dict[str, list[str]] = {}

    def add(self, line: str) -> None:
        self._lines.append(line)

    def add_unused(self, key: str, reason: str) -> None:
        self._unused.setdefault(reason, []).append(key)

    def lines(self) -> tuple[str, ...]:
        unused = (
            f"{', '.join(sorted(set(keys)))}: no effect; {reason}." for reason, keys in self._unused.items()
        )
        return tuple(dict.fromkeys([*self._lines, *unused]))


class Section(Settings):
    UNUSED: ClassVar[dict[str, str]] = {}  # key -> reason

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, given: Any, info: ValidationInfo) -> Any:
        if not (isinstance(given, dict) and isinstance(info.context, Notes)):
            return given
        used = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key in cls.UNUSED:
                info.context.add_unused(key, cls.UNUSED[key])
            elif key not in used:
                raise ValueError(
                    f"the key {quote(key)} is not supported. {suggest(key, [*used, *cls.UNUSED])}"
                )
        return {key: value for key, value in given.items() if key in used}


S = TypeVar("S", bound=Section)


def parse(kind: type[S], given: object, notes: Notes) -> S:
    """Raises a ValueError that names the key."""
    try:
        return kind.model_validate(given, context=notes)
    except ValidationError as error:
        fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        raise ValueError(f"the key {quote(place)} is missing")
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    elif fault["type"] in ("model_type", "dict_type"):
        cause = f"this should be an object, not {quote(fault['input'])}"
    elif fault["type"] == "too_short":
        cause = "this list is too short"
    elif fault["type"] == "too_long":
        cause = "this list is too long"
    else:
        rule = fault["msg"].replace("Input", "this", 1).replace("tuple", "list")
        cause = f"{rule.partition(', unable to')[0]}, not {quote(fault['input'])}"
    raise ValueError(f"{place}: {cause}" if place else cause)
