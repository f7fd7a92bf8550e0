"""Parsing the JSON objects of a model file. Each key is either used, noted as unused, or refused."""

from typing import Any, ClassVar, TypeVar

from pydantic import ValidationError, ValidationInfo, model_validator

from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

# The usual reasons why a key has no effect.
DATA = "the config's data section says what is read"
SIZES = "tables are sized by the fitted vocabularies"
DEVICES = "ctrflow places and tunes the work itself"


class Notes:
    """Collects the sentences that tell the user where ctrflow departs from the file."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._unused: dict[str, list[str]] = {}

    def add(self, line: str) -> None:
        """Add a note, as a whole sentence."""
        self._lines.append(line)

    def add_unused(self, key: str, reason: str) -> None:
        """Note that a key has no effect. Keys with the same `reason` share one line."""
        self._unused.setdefault(reason, []).append(key)

    def lines(self) -> tuple[str, ...]:
        """All notes without repeats, with those about unused keys last."""
        unused = (
            f"{', '.join(sorted(set(keys)))}: no effect; {reason}." for reason, keys in self._unused.items()
        )
        return tuple(dict.fromkeys([*self._lines, *unused]))


class Section(Settings):
    """The base of every JSON object in a model file. Its fields are the keys that ctrflow uses."""

    UNUSED: ClassVar[dict[str, str]] = {}  # the keys that are accepted but have no effect, with the reason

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
    """Validate the JSON value `given` as a `kind`, and add its unused keys to `notes`.

    A fault raises a ValueError that names the key.
    """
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
