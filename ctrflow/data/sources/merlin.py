"""Reading the features of NVTabular-encoded Parquet from the Merlin schema that was saved with it."""

import json
from pathlib import Path
from typing import Any

from ctrflow.config.features import FeaturesConfig, RoleName
from ctrflow.config.schema import Config
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.locations import find_data
from ctrflow.errors import InputError, quote

SCHEMA = ".merlin/schema.json"
MAX_SCHEMA_BYTES = 32 << 20  # enough for as many columns as a file may have


def with_schema_features(config: Config, base: Path) -> Config:
    """Returns the config with the schema's features, if it has `format: nvtabular` and lists none itself."""
    if config.data.format != "nvtabular" or config.features.names:
        return config
    schema = schema_beside(find_data(config.data, base)[0])
    roles = read_roles(schema, leave_out={*config.data.labels, config.data.time, config.data.weight})
    features = FeaturesConfig.model_validate(config.features.model_dump(exclude_defaults=True) | roles)
    return config.model_copy(update={"features": features})


def schema_beside(file: DataFile) -> DataFile:
    """Returns the schema file in the folder of a Parquet file. The schema may not exist."""
    start, _, rest = file.url.rpartition(file.name)
    return DataFile(start + SCHEMA + rest)


def read_roles(schema: DataFile, leave_out: set[str | None]) -> dict[RoleName, dict[str, Any]]:
    """Returns the `features` section that a schema's tags call for, without the columns in `leave_out`.

    Values are used as they are, since they are encoded already. Columns that were encoded jointly share a
    table.
    """
    try:
        with schema.stream() as stream:
            text = stream.read(MAX_SCHEMA_BYTES + 1)
    except InputError as error:
        raise InputError(
            error.message(), "NVTabular's to_parquet writes it; or list the features yourself."
        ) from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise InputError(f"{schema} is over 32 MB, too large for a schema. List the features yourself.")
    roles: dict[RoleName, dict[str, Any]] = {"dense": {}, "categorical": {}, "multi_hot": {}}
    owners: dict[tuple[str, int], str] = {}
    try:
        for column in json.loads(text)["feature"]:
            name, tags = column["name"], set(column.get("annotation", {}).get("tag", []))
            if name in leave_out or "target" in tags:
                continue
            is_list = "valueCount" in column or "list" in tags
            if "categorical" in tags:
                if "max" not in column.get("intDomain", {}):
                    raise InputError(
                        f"{schema} gives no largest code for {quote(name)}. List the features yourself."
                    )
                size = int(column["intDomain"]["max"]) + 1
                owner = owners.setdefault((column["intDomain"].get("name") or name, size), name)
                options = {"codes": size} if owner == name else {"vocabulary": owner}
                roles["multi_hot" if is_list else "categorical"][name] = options
            elif "continuous" in tags:
                if is_list:
                    raise InputError(
                        f"{schema}: {quote(name)} is a list of numbers. List the other features yourself."
                    )
                roles["dense"][name] = {"log": False, "scale": "none"}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{schema} is not a Merlin schema: {quote(error)}.") from None
    if not any(roles.values()):
        raise InputError(f"{schema} tags no column as categorical or continuous. List the features yourself.")
    return roles
