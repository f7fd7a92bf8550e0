"""Typed, immutable records, and how they are stored as JSON. Private."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from ctrflow.errors import InputError, refuse_newer_format

_SWITCHES = (bool, bool | None)


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Settings(Record):
    """A section of a config, which a person wrote."""

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, field: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(field.field_name)].annotation not in _SWITCHES:
            raise ValueError(f"this is no switch, so it cannot be {str(value).lower()}")
        return value


class StoredRecord(Record):
    """A record that describes the folder it lies in. Its file carries a format version."""

    FILE: ClassVar[str]
    FORMAT: ClassVar[int] = 1

    def write(self, folder: Path) -> None:
        fields = {"format": self.FORMAT, **self.model_dump(mode="json")}
        (folder / self.FILE).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        try:
            fields = json.loads(path.read_bytes())
            version = int(fields.pop("format"))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged: it is not JSON with a format version.") from error
        refuse_newer_format(path, version, cls.FORMAT)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{path} is damaged at {fault['loc']}: {fault['msg']}. "
                "If a later ctrflow wrote it, with an option that this one lacks, upgrade ctrflow."
            ) from error
