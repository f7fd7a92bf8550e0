"""Reading a config file, and saying what is wrong with it."""

import math
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from ctrflow.config.features import RoleName
from ctrflow.config.files import MAX_BYTES, read_small
from ctrflow.config.model import option_owners
from ctrflow.config.schema import Config
from ctrflow.errors import InputError, quote, suggest


class _TooLarge(Exception):
    """A YAML node would exceed MAX_BYTES with its aliases written out."""

    def __init__(self, node: Node) -> None:
        self.line = node.start_mark.line + 1


def load_config(path: Path) -> Config:
    """Reads and checks a YAML config. Any fault raises an InputError that names the file and the cause."""
    return check_config(read_fields(path), str(path))


def read_fields(path: Path) -> dict[str, Any]:
    """Returns a YAML config as a dict, whose keys and values have not been checked."""
    try:
        fields = _parse(read_small(path, "config"))
    except OSError as error:
        beside = sorted(map(str, path.parent.glob("*.y*ml"))) if isinstance(error, FileNotFoundError) else []
        hint = f" {suggest(str(path), beside)}" if beside else ""
        raise InputError(f"The config {path} cannot be read: {error.strerror}.{hint}") from error
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        is_unquoted = re.search("alias|block scalar|'%'", str(error))
        hint = " Put quotes around a value that starts with *, > or %." if is_unquoted else ""
        raise InputError(f"{path}{line}: this is not valid YAML: {error.problem}.{hint}") from error
    except _TooLarge as error:
        raise InputError(
            f"{path}, line {error.line}: with its aliases written out, the config is over the limit of 1 MB. "
            "Use fewer aliases within one another, and none within the value that it names."
        ) from None
    except (YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not a config: it should have the keys name, data and features.")
    return fields


def check_config(fields: Mapping[str, Any], source: str) -> Config:
    """Returns the config with these fields. A fault raises an InputError that starts with `source`."""
    try:
        # A section whose lines are all commented out reads as null.
        return Config.model_validate({key: {} if _is_empty(key, v) else v for key, v in fields.items()})
    except ValidationError as error:
        raise InputError(f"{source}: {explain(error)}") from error


def load_configs(paths: Sequence[Path]) -> dict[Path, Config]:
    """Reads several configs, and returns them by absolute path. No two may have the same `name`."""
    configs = {path.absolute(): load_config(path) for path in paths}
    owners: dict[str, Path] = {}
    for path, config in configs.items():
        if (owner := owners.setdefault(config.name, path)) != path:
            raise InputError(f"{owner} and {path} both have the name {quote(config.name)}. Rename one.")
    return configs


def _parse(text: bytes) -> Any:
    """Parses YAML. A few nested aliases can stand for billions of values, so their size is checked first."""
    yaml = YAML(typ="safe", pure=True)
    if (root := yaml.compose(text)) is None:
        return None
    _expanded_size(root, {})
    return yaml.constructor.construct_document(root)


def _expanded_size(node: Node, sizes: dict[int, float]) -> float:
    """Returns about how many characters the node has with its aliases written out, or raises _TooLarge.

    `sizes` remembers the nodes that have been measured, by their `id`.
    """
    if id(node) not in sizes:
        sizes[id(node)] = math.inf  # a node that contains itself meets this size, and is refused
        if isinstance(node, ScalarNode):
            sizes[id(node)] = 1 + len(node.value)
        else:
            children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    if sizes[id(node)] > MAX_BYTES:
        raise _TooLarge(node)
    return sizes[id(node)]


def _is_empty(key: str, section: object) -> bool:
    return section is None and key not in ("name", "retries")


def explain(error: ValidationError, *section: str, as_flag: bool = False) -> str:
    """Words the main fault in a config for the user. `section` is the path of the part that was validated.

    With `as_flag`, the message names the command-line flag in place of the key.
    """
    # A misspelt key also makes the right one go missing; the misspelling is the cause.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    location = (*section, *fault["loc"])
    place = ".".join(map(str, location))
    if as_flag and location:
        place = "--" + str(location[0]).replace("_", "-")
    if fault["type"] == "extra_forbidden":
        return f"there is no key {quote(place)}. {_hint(location)}"
    if fault["type"] == "missing":
        return f"the key {quote(place)} is missing."
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    elif fault["type"] in ("too_short", "string_too_short"):
        cause = "this cannot be empty"
    elif fault["type"] == "model_type":
        cause = f"this should be a mapping of keys to values, not {quote(fault['input'])}"
    else:
        rule = fault["msg"].replace("Input", "this", 1).replace("tuple", "list")
        cause = f"{rule.partition(', unable to')[0]}, not {quote(fault['input'])}"
    return f"{place + ': ' if place else ''}{cause}{'' if cause[-1] in '.?' else '.'}"


def _hint(location: Sequence[int | str]) -> str:
    """Returns a sentence that suggests what an unknown key at this path was meant to be."""
    key = str(location[-1])
    if tuple(location) == ("schedule", "retrain"):
        return 'Did you mean "cron", which is when to retrain?'
    is_misspelt = len(location) == 2 and get_close_matches(key, _keys_at(location[:1]), cutoff=0.8)
    for section in Config.model_fields if len(location) < 3 and not is_misspelt else []:
        if key in _keys_at([section]):
            return f"Did you mean {quote(f'{section}.{key}')}?"
    if location[0] == "features" and len(location) == 4 and key not in (keys := _keys_at(location[:-1])):
        for role in get_args(RoleName):
            if key in _keys_at(["features", role, ""]):
                return f"That is an option under {role}. These are here: {', '.join(keys)}."
    return suggest(key, _keys_at(location[:-1]))


def _keys_at(location: Sequence[int | str]) -> list[str]:
    """Returns the keys that the config allows under this path."""
    if tuple(location) == ("model",):
        return ["type", *option_owners()]
    kind: Any = Config
    for step in location:
        if get_origin(kind) in (dict, tuple):
            kind = get_args(kind)[get_origin(kind) is dict]
        elif step in getattr(kind, "model_fields", ()):
            kind = kind.model_fields[step].annotation
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
    return list(kind.model_fields) if isinstance(kind, type) and issubclass(kind, BaseModel) else []
