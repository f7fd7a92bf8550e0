"""Exporting a bundle as a model for Triton Inference Server's Python back end, with the code it needs."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import ctrflow
from ctrflow.bundle.format.manifest import SCORING_PACKAGES, bundle_digest, verify
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.types.base import WireType
from ctrflow.errors import InputError
from ctrflow.registry.reference import NotRegistered, locate
from ctrflow.serving.protocol.limits import MAX_ROWS
from ctrflow.serving.protocol.metadata import CONFIG_TYPES, wire_types
from ctrflow.stages import publish

# The folders of ctrflow that scoring does not import.
_NOT_NEEDED = ("__pycache__", "cli", "engines", "flows", "kernels", "models", "hugectr", "tasks", "training")
_MODEL = '''"""Scores the bundle beside it, with the copy of ctrflow beside it."""

import os
import sys

# Triton may reload a model whose folder changes, so nothing is cached there.
sys.dont_write_bytecode = True
sys.path.insert(0, os.path.dirname(__file__))

from ctrflow.serving.triton.model import TritonPythonModel
'''


def export_to_triton(model: str, repository: Path) -> Path:
    """Add `model`, a registered name or a bundle's folder, to a Triton model repository.

    This returns the model's folder there. Earlier versions stay in that folder, and its config serves the
    version that was exported last.
    """
    location = locate(model)
    bundle = Bundle(location.folder)
    folder, digest = repository / bundle.manifest.name, bundle_digest(location.folder)
    if repository.resolve().is_relative_to(location.folder):
        raise InputError(f"{repository} is inside the bundle. Give -o another folder.")
    earlier = {int(path.name): _digest(path) for path in folder.glob("*") if path.name.isdecimal()}
    if None in earlier.values() or (not earlier and (folder / "config.pbtxt").exists()):
        raise InputError(f"{folder} holds a model that ctrflow did not write. Give -o another folder.")
    same = (number for number, other in earlier.items() if other == digest)
    number = location.version or next(same, max(earlier, default=0) + 1)
    if earlier.get(number, digest) != digest:
        raise InputError(
            f"{folder / str(number)} holds another bundle. Delete it, or give -o another folder."
        )

    other_inputs = _other_inputs(folder, earlier, is_registered=location.version is not None)

    def fill(draft: Path) -> None:
        shutil.copytree(location.folder, draft / "bundle")
        ignored = shutil.ignore_patterns(*_NOT_NEEDED)
        shutil.copytree(Path(ctrflow.__file__).parent, draft / "ctrflow", ignore=ignored)
        (draft / "model.py").write_text(_MODEL)

    publish(folder / str(number), fill)
    (folder / "requirements.txt").write_text(
        "".join(f"{name}=={version(name)}\n" for name in SCORING_PACKAGES)
    )
    (draft := folder / ".config.draft").write_text(_config(bundle, number, other_inputs))
    draft.replace(folder / "config.pbtxt")
    return folder


def _digest(version_folder: Path) -> str | None:
    return bundle_digest(bundle) if (bundle := version_folder / "bundle").is_dir() else None


def _other_inputs(folder: Path, earlier: Iterable[int], is_registered: bool) -> dict[str, WireType]:
    """Return the datatypes of the inputs of the versions that were exported earlier, and of the challenger.

    Triton refuses an input that the config does not list. With these listed as optional, callers can start to
    send a column before the version that needs it, and go on sending one that is no longer read.
    """
    folders = [folder / str(number) / "bundle" for number in sorted(earlier)]
    if is_registered:
        with suppress(NotRegistered):
            folders.append(locate(f"{folder.name}@challenger").folder)
    inputs: dict[str, WireType] = {}
    for other in folders:
        with suppress(InputError):  # a damaged version must not keep a good one from replacing it
            signature = verify(other).signature
            inputs |= wire_types(signature.optional_inputs) | wire_types(signature.inputs)
    return inputs


def _config(bundle: Bundle, number: int, other_inputs: dict[str, WireType]) -> str:
    """Write the `config.pbtxt` that serves version `number`."""
    needed = wire_types(bundle.signature.inputs)
    own = wire_types(bundle.signature.optional_inputs) | needed
    inputs = [
        f'input {{ name: "{_escaped(name)}" data_type: {CONFIG_TYPES[kind.datatype]} dims: {kind.width or 1}'
        + (" }" if name in needed else " optional: true }")
        for name, kind in (own | {n: kind for n, kind in other_inputs.items() if n not in own}).items()
    ]
    lines = [
        'backend: "python"',
        f"max_batch_size: {MAX_ROWS}",
        *inputs,
        *(
            f'output {{ name: "{_escaped(name)}" data_type: TYPE_FP32 dims: 1 }}'
            for name in bundle.signature.output_names
        ),
        f"version_policy {{ specific {{ versions: {number} }} }}",
        "dynamic_batching {}",
        "# Processes that score side by side. They share the tables, and divide the cores.",
        "instance_group { count: 1 kind: KIND_CPU }",
    ]
    return "\n".join(lines) + "\n"


def _escaped(name: str) -> str:
    """Escape a name for a string in protobuf's text format."""
    is_plain = (32 <= byte < 127 and byte not in b'"\\' for byte in name.encode())
    return "".join(
        chr(b) if plain else f"\\{b:03o}" for b, plain in zip(name.encode(), is_plain, strict=True)
    )
