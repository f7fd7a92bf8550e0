"""What a bundle folder holds, and proof that it is whole."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from ctrflow.bundle.format.signature import Signature
from ctrflow.config.model import ModelConfig
from ctrflow.config.schema import TableType
from ctrflow.data.side_tables import SIDE_TABLES
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.errors import InputError
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, file_digest
from ctrflow.threads import in_threads

GRAPH = "model.onnx"
DENSE_WEIGHTS = "dense.safetensors"
POOLED = "pooled"  # the graph's tensor between its pooling and its dense part
SEEN_ROWS = "seen-rows.npy"
TRAFFIC = "traffic.safetensors"
# What scoring needs. Not ctrflow itself: it is on no package index, so that name would install a stranger's.
SCORING_PACKAGES = (
    "filelock",
    "fsspec",
    "msgpack",
    "numba",
    "numpy",
    "onnx",
    "onnxruntime",
    "pyarrow",
    "pydantic",
    "safetensors",
)


def table_file(table: int) -> str:
    return f"table-{table}.npy"


def scales_file(table: int) -> str:
    return f"table-{table}-scales.npy"


def sums_file(table: int) -> str:
    return f"table-{table}-sums.npy"


def cache_file(coder: int) -> str:
    return f"cache-{coder}.safetensors"


def bag_inputs(feature: int) -> tuple[str, str]:
    """The graph's inputs for a multi-hot feature: padded ids, and the lengths that a mean divides by."""
    return f"bag_{feature}", f"length_{feature}"


class Manifest(StoredRecord):
    FILE: ClassVar[str] = "manifest.json"
    FORMAT: ClassVar[int] = 4  # 3 has one task, and no signature, vectors, data.id or AUCs of columns
    OLDEST_FORMAT: ClassVar[int] = 3

    class Table(Record):
        features: tuple[int, ...]  # the sparse features that read it
        dim: int

    name: str  # of the pipeline, under which the folder is served
    model: ModelConfig
    signature: Signature
    tables: tuple[Table, ...]
    lookups: tuple[tuple[int, int], ...]  # the feature and the table of each vector in `pooled`
    table_type: TableType
    clustered_coders: tuple[int, ...]  # those that have a cache file
    cached_coders: tuple[int, ...]  # of these, those whose cache is on: their bags' tables have stored sums
    is_cache_forced: bool  # by the config, and so also on a GPU
    data: SplitSummary  # which rows the model was trained and tuned on
    unknown_shares: dict[str, float]  # of each feature's ids, in test rows
    # The largest difference between torch's scores and the bundle's, and what export allowed it to be.
    parity: tuple[float, float]
    sha256: dict[str, str]
    has_later_side_tables: bool = False  # than those that it was trained with

    @classmethod
    def migrate(cls, fields: dict[str, Any], version: int, folder: Path) -> dict[str, Any]:
        """Format 3 has the calibration of its one task, and the rest of a signature follows from its
        features.
        """
        data, calibration = SplitSummary.model_validate(fields["data"]), fields.pop("calibration")
        return fields | {"signature": Signature.of(FittedFeatures.read(folder / STATE), data, [calibration])}

    @property
    def scores_digest(self) -> str:
        """The same for bundles that differ only in how they are stored, as in their caches."""
        tables = sorted(item for item in self.sha256.items() if item[0].startswith(SIDE_TABLES))
        weights = self.sha256[DENSE_WEIGHTS]
        return digest([weights, tables]) if self.has_later_side_tables else weights


def checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    names = (path.relative_to(folder).as_posix() for path in files)
    return dict(zip(names, in_threads(file_digest, files), strict=True))


def bundle_digest(folder: Path) -> str:
    """The bundle's identity. The manifest holds every other file's checksum."""
    return file_digest(folder / Manifest.FILE)


def verify(folder: Path) -> Manifest:
    if not (folder / Manifest.FILE).is_file():
        raise InputError(f"{folder} is not a bundle: it has no {Manifest.FILE}.")
    manifest = Manifest.read(folder)
    if fault := damaged_file(folder, manifest.sha256):
        raise InputError(f"The bundle {folder} is damaged: {fault}. Copy it again.")
    return manifest


def damaged_file(folder: Path, sha256: Mapping[str, str]) -> str | None:
    for name in sha256:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
            return f"it has no {name}"
    for name, found in zip(sha256, in_threads(file_digest, map(folder.joinpath, sha256)), strict=True):
        if found != sha256[name]:
            return f"{name} fails its checksum"
    return None
