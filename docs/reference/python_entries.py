"""The entries of python.md, from the signatures and docstrings of the public names."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from typing import Any

PACKAGES = ("ctrflow", "ctrflow.kernels", "ctrflow.cache")
# The classes that ctrflow's functions return. Users do not construct them.
RESULTS = (
    "ctrflow.bundle.model:Model",
    "ctrflow.experiments.experiment:Experiment",
    "ctrflow.experiments.comparison_table:Comparison",
    "ctrflow.experiments.comparison_table:ComparedModel",
)


def python_entries() -> str:
    """Returns the Markdown of every public function and class."""
    parts = []
    for package in PACKAGES:
        parts.append(f"## `{package}`")
        for name in pkgutil.resolve_name(package).__all__:
            parts += _entry(name, pkgutil.resolve_name(f"{package}:{name}"))
        for path in RESULTS if package == "ctrflow" else ():
            parts += _entry(path.partition(":")[2], pkgutil.resolve_name(path), is_result=True)
    return "\n\n".join(parts)


def _entry(name: str, thing: Any, is_result: bool = False) -> Iterator[str]:
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    yield f"### {name}"
    if not (is_result or is_error or hasattr(thing, "fit")):
        yield f"`{name}{_signature(thing)}`"
    yield _markdown(thing).partition("\n\n")[0] if is_error else _markdown(thing)
    if not inspect.isclass(thing) or is_error:
        return
    if not is_result and not hasattr(thing, "fit") and getattr(vars(thing).get("__init__"), "__doc__", None):
        yield _markdown(thing.__init__)
    # A result's inherited members have entries under their own class.
    bases = (
        [thing] if is_result else [base for base in thing.__mro__ if base.__module__.startswith("ctrflow")]
    )
    for member in dict.fromkeys(key for base in bases for key in vars(base) if not key.startswith("_")):
        value = inspect.getattr_static(thing, member)
        if isinstance(value, property):
            yield f"**`.{member}`**: {_markdown(value)}"
        elif inspect.isroutine(value) and member != "extra_repr":
            yield f"**`.{member}{_signature(getattr(thing, member))}`**: {_markdown(getattr(thing, member))}"


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    return str(
        inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"])
    )


def _markdown(thing: Any) -> str:
    """Returns a docstring, with its examples fenced, and its sections such as `Args:` as lists."""
    if not (text := inspect.getdoc(thing)):
        sys.exit(f"{thing} is public, and needs a docstring.")

    def as_list(section: re.Match[str]) -> str:
        entries = re.sub(r"(?m)^    ([\w*, ]+):", r"- `\1`:", re.sub(r"\n {8,}", " ", section[2]))
        return entries if section[1] != "Raises" else f"{section[1]}:\n\n{entries}"

    text = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text)
    return re.sub(r"(?m)^(Args|Attributes|Raises):\n((?:    .*\n?)+)", as_list, text)
