"""The one way to declare a function that Numba compiles. Private.

Numba's own cache notices only a change to the file that defines a function, although the functions and
constants of other files are compiled into it too. Here a cached function is named by a digest of all that it
is compiled from. So an upgrade never runs old code, and an edit recompiles only what it reaches.
"""

import dis
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import IndexDataCacheFile, NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import ReduceMixin

from ctrflow.cache_folders import cache_folder


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Use as `@jit`, or with the options of `numba.njit`, as in `@jit(nogil=True)`.

    The function is compiled at its first call, and kept in `cache_folder` for later processes.
    """
    if function is None:
        return partial(jit, **options)
    if enclosed := [cell.cell_contents for cell in function.__closure__ or ()]:
        # Closures of one function share its name. If they were compiled in different processes, Numba would
        # give their code the same symbol too, and whichever was loaded first would run for all of them.
        described = repr(list(_describe(enclosed, _package(function), set())))
        function.__qualname__ += "_" + hashlib.sha256(described.encode()).hexdigest()[:16]
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = _Cache(dispatcher)  # Numba has no public way to give one function a cache
    return dispatcher


class _Cache(NullCache):
    """A disk cache for one compiled function, whose files are named by a digest of all that it compiles in.

    Each signature has its own files, so processes that compile at the same time cannot mix them up.
    """

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if file := self._file(signature, context.codegen()):
            with suppress(Exception):  # a damaged file can raise anything, and is compiled anew
                return (stored := file.load(signature)) and CompileResult._rebuild(context, *stored)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # it holds addresses that are valid in this process alone
            return
        if file := self._file(signature, result.codegen):
            with suppress(OSError):  # such as a full disk
                file.flush()
                file.save(signature, result._reduce())

    def _file(self, signature: Any, codegen: Any) -> Any:
        if not (folder := cache_folder()):
            return None
        function = self._dispatcher.py_func
        tools = sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK
        source = _describe(self._dispatcher, _package(function), set())
        digest = hashlib.sha256(repr([tools, codegen.magic_tuple(), signature, *source]).encode()).hexdigest()
        return IndexDataCacheFile(
            str(folder), f"{function.__module__}.{function.__name__}-{digest[:32]}", digest
        )


def _package(function: Callable[..., Any]) -> str:
    return function.__module__.partition(".")[0]


def _describe(value: Any, package: str, seen: set[FunctionType]) -> Iterator[object]:
    """Yields all that Numba compiles in for this value. Code from outside `package` gives only its name.

    The objects in memory are described, since their files may have been upgraded since they were imported.
    """
    parts: Any = ()
    if isinstance(value, ReduceMixin):  # a compiled function, or an intrinsic
        yield sorted(getattr(value, "targetoptions", {}).items())
        parts = [value.__wrapped__]
    elif isinstance(value, FunctionType):
        yield value.__module__, value.__qualname__
        if _package(value) == package and value not in seen:
            seen.add(value)
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, enclosed]
            parts += _globals(value.__code__, value.__globals__, package)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, value.co_argcount
        parts = value.co_consts
    elif isinstance(value, tuple | list | frozenset | dict):
        yield type(value).__name__, getattr(value, "_fields", None), len(value)
        ordered = sorted(value, key=repr) if isinstance(value, frozenset) else value
        parts = value.items() if isinstance(value, dict) else ordered
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type):  # a named tuple or an enumeration, if it is ours
        yield value, getattr(value, "_fields", None)
        parts = [getattr(value, "_field_defaults", None), dict(getattr(value, "__members__", {}))]
    else:
        yield type(value), value
    for part in parts:
        yield from _describe(part, package, seen)


def _globals(code: CodeType, namespace: dict[str, Any], package: str) -> Iterator[object]:
    """Yields the global values that the code and its inner functions read, including `module.name`."""
    value = None
    for step in dis.get_instructions(code):
        is_our_module = isinstance(value, ModuleType) and value.__name__.partition(".")[0] == package
        if step.opname == "LOAD_GLOBAL":
            yield (value := namespace.get(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and is_our_module:
            yield (value := getattr(value, step.argval))
        elif step.opname != "EXTENDED_ARG":
            value = None
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals(inner, namespace, package)
