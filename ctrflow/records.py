"""Typed, immutable records, and how they are stored as JSON. This module is private."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from ctrflow.errors import InputError, refuse_newer_format

_SWITCHES = (bool, bool | None)


class Record(BaseModel):
    """An immutable set of typed fields, which refuses a field that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def changed_fields(record: BaseModel) -> list[str]:
    """Returns the names of the fields whose values are not their defaults.

    A field named `kind` tells classes apart, so it is always included.
    """
    return [
        name
        for name, field in type(record).model_fields.items()
        if name == "kind" or getattr(record, name) != field.get_default(call_default_factory=True)
    ]


R = TypeVar("R", bound=BaseModel)


def with_defaults(record: R, *names: str) -> R:
    """Returns a copy with these fields at their defaults, so that they count in no comparison or key."""
    fields = type(record).model_fields
    return record.model_copy(
        update={name: fields[name].get_default(call_default_factory=True) for name in names}
    )


class Settings(Record):
    """A section of a config, which a person wrote. Only its switches take true or false."""

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, field: ValidationInfo) -> Any:
        kind = cls.model_fields[str(field.field_name)].annotation
        if isinstance(value, bool) and kind not in _SWITCHES:
            raise ValueError(f"this is no switch, so it cannot be {str(value).lower()}")
        if isinstance(value, list | tuple | dict) and _has_numbers(kind):
            for item in value.values() if isinstance(value, dict) else value:
                if isinstance(item, bool):
                    raise ValueError(f"this takes numbers, so it cannot hold {str(item).lower()}")
        return value


def _has_numbers(kind: Any) -> bool:
    """Returns whether a type is built from int or float, as `tuple[PositiveInt, ...] | None` is."""
    return any(part in (int, float) or _has_numbers(part) for part in get_args(kind))


class StoredRecord(Record):
    """A record that is stored as JSON in the folder that it describes, with a format version."""

    FILE: ClassVar[str]  # the file's name within the folder
    FORMAT: ClassVar[int] = 1  # the version that this release writes
    OLDEST_FORMAT: ClassVar[int] = 1  # the oldest version that any release wrote

    @classmethod
    def migrate(cls, fields: dict[str, Any], version: int, folder: Path) -> dict[str, Any]:
        """Returns today's fields from those of an older format. Added fields need no migration."""
        return fields

    def write(self, folder: Path) -> None:
        """Writes the record as FILE in `folder`."""
        fields = {"format": self.FORMAT, **self.model_dump(mode="json")}
        (folder / self.FILE).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the record in `folder`. A damaged file, or an unknown format, raises an InputError."""
        path = folder / cls.FILE
        try:
            fields = json.loads(path.read_bytes())
            version = int(fields.pop("format"))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged: it is not JSON with a format version.") from error
        refuse_newer_format(path, version, cls.FORMAT)
        if version < cls.OLDEST_FORMAT:
            raise InputError(f"{path} has format {version}, which no release wrote. Train the model again.")
        try:
            return cls.model_validate(
                fields if version == cls.FORMAT else cls.migrate(fields, version, folder)
            )
        except KeyError as error:
            raise InputError(f"{path} is damaged: it lacks the field {error}.") from error
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{path} is damaged at {fault['loc']}: {fault['msg']}. "
                "If a later ctrflow wrote it, with an option that this one lacks, upgrade ctrflow."
            ) from error
