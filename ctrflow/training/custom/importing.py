"""Importing a custom model's module afresh, and computing the digest of its source files."""

import ast
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path

from ctrflow.errors import InputError, quote, suggest
from ctrflow.models.custom import blamed_on
from ctrflow.stages import digest, file_digest

_appended: list[str] = []  # the folder that the last import added to sys.path, which the next one removes
_base: list[Path] = []  # the last config's folder, even if it was on sys.path already


def custom_folder() -> Path | None:
    """The `base` of the last `import_custom`, for another process to import from."""
    return _base[0] if _base else None


def import_custom(path: str, base: Path) -> str:
    """Import the model `path`, written as `module:Class`, and return the digest of its source files.

    `base` is the config's folder, which is searched before anywhere else.
    """
    name, _, attribute = path.partition(":")
    package = name.partition(".")[0]
    if package == "__main__" or package in sys.stdlib_module_names:
        raise InputError(
            f"{path}: {package} is a name of Python's own. Put the model in a file named otherwise."
        )
    while _appended:
        with suppress(ValueError):
            sys.path.remove(_appended.pop())
    _base[:] = [base]
    importlib.invalidate_caches()
    roots = [base, *_install_roots(package)]
    if not _find(name, roots):
        raise InputError(
            f"{path}: there is no {name.replace('.', '/')}.py in {base}, the config's folder, and no such "
            "module is installed."
        )
    sources = _sources(name, roots)
    # A process that runs twice must not train the code of its first run under the key of its second.
    for stale, file in sources.items():
        sys.modules.pop(stale, None)
        with suppress(OSError):  # cached bytecode misses an edit that keeps the size and the mtime's second
            Path(cache_from_source(str(file))).unlink()
    if _is_in(package, base):
        sys.modules.pop(package, None)  # it may be a package of the same name from another config's folder
    sys.path.insert(0, str(base))
    try:
        with blamed_on(path, f"import {name}"):
            module = importlib.import_module(name)
    finally:
        sys.path.remove(str(base))
    if str(base) not in sys.path:
        # Imports inside the model's functions need the folder later. It goes last, so it hides no library.
        sys.path.append(str(base))
        _appended.append(str(base))
    if not hasattr(module, attribute):
        defined = [
            key for key, value in vars(module).items() if getattr(value, "__module__", None) in sources
        ]
        raise InputError(f"{path}: {name} has no {quote(attribute)}. {suggest(attribute, defined)}")
    return digest({module: file_digest(file) for module, file in sorted(sources.items())})


def own_sources(path: str, base: Path) -> list[Path]:
    """The source files of the model `path` that lie in the config's folder `base`, and are not installed."""
    return list(_sources(path.partition(":")[0], [base]).values())


def _install_roots(package: str) -> list[Path]:
    """The folders from which an installed package would be imported."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(package, None) for finder in finders)), None)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if place]


def _is_in(package: str, base: Path) -> bool:
    return package != "ctrflow" and PathFinder.find_spec(package, [str(base)]) is not None


def _find(name: str, roots: list[Path]) -> Path | None:
    stems = (root.joinpath(*name.split(".")) for root in roots)
    files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
    return next(filter(Path.is_file, files), None)


def _sources(name: str, roots: list[Path]) -> dict[str, Path]:
    """The files of a module, and of all that it imports from its package or from the config's folder.

    The result is keyed by module name. `roots` are the folders to search, with the config's folder first.
    """
    top_package = name.partition(".")[0]
    found, waiting = {}, [name]
    while waiting:
        name = waiting.pop()
        package = name.partition(".")[0]
        if not name or name in found or package == "ctrflow" or package in sys.stdlib_module_names:
            continue
        waiting.append(name.rpartition(".")[0])
        if file := _find(name, roots if package == top_package else roots[:1]):
            found[name] = file
            waiting.extend(_imports(name, file))
    return found


def _imports(name: str, file: Path) -> Iterator[str]:
    """The dotted names that the module `name` imports. Some may be attributes, and not modules."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # importing the module will report the error
    parents = name.split(".") if file.stem == "__init__" else name.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = parents[: len(parents) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)
