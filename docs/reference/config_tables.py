"""The tables of configuration.md, from the config's schema. Import this before anything else of ctrflow."""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from ctrflow.records import Settings

# With this, pydantic reads the keys' docstrings from the source of each class that is defined from here on.
# That is too slow for the product itself.
Settings.model_config["use_attribute_docstrings"] = True

from ctrflow.config.data import FileFormat  # noqa: E402
from ctrflow.config.features import IdOptions, ListOptions, PretrainedConfig  # noqa: E402
from ctrflow.config.live import Lag  # noqa: E402
from ctrflow.config.location import IcebergConfig, Location, SqlConfig  # noqa: E402
from ctrflow.config.model import CommonOptions, ModelConfig, ModelOptions, all_options  # noqa: E402
from ctrflow.config.schema import Config  # noqa: E402
from ctrflow.config.values import Duration  # noqa: E402
from ctrflow.models.default_inputs import InputOptions  # noqa: E402

# The headings of the classes whose keys several sections take.
SHARED = {
    FileFormat: "File keys",
    IcebergConfig: "Iceberg keys",
    SqlConfig: "SQL keys",
    IdOptions: "Id options",
    ListOptions: "List options",
    PretrainedConfig: "Pretrained",
    InputOptions: "Input layers",
    CommonOptions: "Built-in models",
}
PRIVATE = {"resolved"}
NAMES = {bool: "switch", int: "integer", float: "number", str: "text", Duration: "duration", Lag: "duration"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
BAR = r"\|"  # an unescaped bar would end the table's cell


def sections(kind: type[Settings], path: str, headings: dict[type, str]) -> Iterator[str]:
    """Yields the Markdown of one config class, and then that of the classes nested in it.

    `path` is the class's place in the config. `headings` collects the heading of each class that is written.
    """
    headings[kind] = heading = SHARED.get(kind) or (f"`{path}`" if path else "Top level")
    base, below, lines = kind.__base__, [], []
    for key, field in kind.model_fields.items():
        if key in PRIVATE or (key in base.model_fields and base is not Location):
            continue
        if inner := _section_of(field.annotation, f"{path}.{key}".strip(".")):
            below.append(inner)
        if path or not inner:
            if not field.description:
                sys.exit(f"{kind.__name__}.{key} needs a docstring.")
            cells = [
                f"`{key}`",
                _values(field.annotation, *field.metadata),
                _default(field),
                field.description,
            ]
            lines.append(f"| {' | '.join(' '.join(cell.split()).replace('|', BAR) for cell in cells)} |")
    about = [inspect.cleandoc(kind.__doc__)] if kind.__doc__ else []
    if base not in (Settings, ModelOptions, Location):
        name = SHARED.get(base) or headings[base]
        anchor = re.sub(r"[^a-z_ -]", "", name.lower()).replace(" ", "-")
        about.append(f"This section also takes the keys under [{name}](#{anchor}).")
    yield f"{'###' if '.' in path or kind in SHARED else '##'} {heading}"
    yield from ["\n".join(about)] if about else []
    yield "\n".join(["| Key | Values | Default | Meaning |", "|---|---|---|---|", *lines])
    if base in SHARED and base not in headings:
        yield from sections(base, path, headings)
    for inner in below:
        if inner[0] not in SHARED or inner[0] not in headings:
            yield from sections(*inner, headings)
    if kind is ModelConfig:
        yield from sections(CommonOptions, path, headings)
        for name, options in all_options().items():
            if options is not CommonOptions:
                yield from sections(options, f"model.type: {name}", headings)


def _section_of(kind: Any, path: str) -> tuple[type[Settings], str] | None:
    """Returns the config class within a key's type, with that class's path, or None for a plain value."""
    if get_origin(kind) is UnionType and NoneType in get_args(kind):
        return _section_of(get_args(kind)[0], path)
    if get_origin(kind) in (dict, tuple):
        is_mapping = get_origin(kind) is dict
        return _section_of(get_args(kind)[is_mapping], f"{path}{'.*' if is_mapping else '[]'}")
    return (
        (kind, path)
        if inspect.isclass(kind) and issubclass(kind, Settings) and not issubclass(kind, Duration)
        else None
    )


def _values(kind: Any, *rules: object) -> str:
    """Describes a key's type and bounds, for the column Values."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        fields = [rule for field in inner[1:] for rule in getattr(field, "metadata", [field])]
        return _values(inner[0], *fields, *rules)
    if origin in (Union, UnionType):
        return " or ".join(_values(one, *rules) for one in inner if one is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in inner)
    if origin is tuple:
        each = _values(inner[0])
        return f"{'list' if inner[-1] is ... else 'pair'}" + ("" if each == "any" else f", each {each}")
    if origin is dict:
        return "mapping" + (f" to {_values(inner[1])}" if get_origin(inner[1]) is Literal else "")
    limits = [
        f"{sign} {_number(getattr(rule, name))}"
        for rule in rules
        for name, sign in BOUNDS.items()
        if abs(getattr(rule, name, 1e18)) < 1e18  # larger bounds only guard a type's range
    ]
    name = NAMES.get(kind) or ("mapping" if _section_of(kind, "") else "any")
    return f"{name} {', '.join(limits)}".strip()


def _default(field: FieldInfo) -> str:
    """Describes a key's default. The cell is empty for a key that is unset by default."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return (
        "" if value in (None, (), {}, (None, None)) or _section_of(type(value), "") else f"`{_yaml(value)}`"
    )


def _yaml(value: Any) -> str:
    if isinstance(value, Duration):
        return str(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def _number(value: float) -> str:
    return f"{value:,}".removesuffix(".0")


def config_tables() -> str:
    """Returns the Markdown of every section of the config."""
    return re.sub(r"\]\((?!#)", "](../", "\n\n".join(sections(Config, "", {})))  # links start from docs/
