"""A bundle's manifest, the names of its files, and the checksums that show the bundle to be whole."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from ctrflow.bundle.format.digests import file_digests
from ctrflow.bundle.format.signature import Signature
from ctrflow.config.model import ModelConfig
from ctrflow.config.schema import TableType
from ctrflow.data.side_tables import SIDE_TABLES
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.errors import InputError
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, file_digest

GRAPH = "model.onnx"  # the whole model, for ONNX Runtime
DENSE_WEIGHTS = "dense.safetensors"  # the weights outside the embedding tables, for torch
POOLED = "pooled"  # the graph's tensor between its pooling and its dense part
SEEN_ROWS = "seen-rows.npy"  # without a time column: hashes of the train and validation rows, for the gate
TRAFFIC = "traffic.safetensors"  # see `ctrflow.bundle.format.traffic`
# The packages that scoring needs. ctrflow itself is left out: it is on no package index, so that name would
# install a stranger's package.
SCORING_PACKAGES = (
    "filelock",
    "fsspec",
    "joblib",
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
    """Returns the file name of an embedding table's rows."""
    return f"table-{table}.npy"


def scales_file(table: int) -> str:
    """Returns the file name of an int8 table's scale and offset for each row."""
    return f"table-{table}-scales.npy"


def sums_file(table: int) -> str:
    """Returns the file name of a table's partial sums."""
    return f"table-{table}-sums.npy"


def cache_file(coder: int) -> str:
    """Returns the file name of the clusters of a coder's partial-sum cache."""
    return f"cache-{coder}.safetensors"


def bag_inputs(feature: int) -> tuple[str, str]:
    """Returns the names of the graph's inputs for a bag: its padded ids, and the lengths for mean pooling."""
    return f"bag_{feature}", f"length_{feature}"


def sequence_inputs(sequence: int) -> tuple[str, ...]:
    """Returns the names of the graph's tensors that hold the nth unpooled sequence, as a `Jagged` does.

    Like POOLED, they lie between the graph's lookups and its dense part.
    """
    return tuple(f"{part}_{sequence}" for part in ("items", "details", "starts", "lengths", "steps"))


class Manifest(StoredRecord):
    """The description of a bundle: its model, signature, tables and data, and its files' checksums."""

    FILE: ClassVar[str] = "manifest.json"
    # Format 3 has one task, and no signature, vectors, live features, data.id or AUCs of columns.
    FORMAT: ClassVar[int] = 4
    OLDEST_FORMAT: ClassVar[int] = 3

    class Table(Record):
        """One embedding table, of rows that are `dim` wide."""

        features: tuple[int, ...]  # the sparse features that read the table
        dim: int

    name: str  # the pipeline's name, under which the bundle is served
    model: ModelConfig
    signature: Signature
    tables: tuple[Table, ...]
    lookups: tuple[tuple[int, int], ...]  # the feature and the table of each embedding in `pooled`, in order
    sequence_lookups: tuple[tuple[int, int], ...] = ()  # the same for the sequences that are not pooled
    table_type: TableType  # the precision in which the tables are stored
    clustered_coders: tuple[int, ...]  # the coders that have a cache file
    cached_coders: tuple[int, ...]  # the clustered coders whose cache is on, and whose sums are stored
    is_cache_forced: bool  # whether the config switched the cache on, which also holds on a GPU
    data: SplitSummary  # which rows the model was trained and tuned on
    unknown_shares: dict[str, float]  # by feature: the share of unknown ids in the test rows
    # The largest difference between torch's scores and the bundle's, and what export allowed it to be.
    parity: tuple[float, float]
    sha256: dict[str, str]  # of every other file, by its path in the bundle
    has_later_side_tables: bool = False  # whether the side tables were replaced after training
    store: str | None = None  # for live features: the URL of serving.store, without its password

    @classmethod
    def migrate(cls, fields: dict[str, Any], version: int, folder: Path) -> dict[str, Any]:
        """Upgrades format 3, by building a signature from its features and its one calibration."""
        data, calibration = SplitSummary.model_validate(fields["data"]), fields.pop("calibration")
        return fields | {"signature": Signature.of(FittedFeatures.read(folder / STATE), data, [calibration])}

    @property
    def scores_digest(self) -> str:
        """A digest that is the same for bundles that give the same scores, such as after a cache refresh."""
        tables = sorted(item for item in self.sha256.items() if item[0].startswith(SIDE_TABLES))
        weights = self.sha256[DENSE_WEIGHTS]
        return digest([weights, tables]) if self.has_later_side_tables else weights


def checksums(folder: Path) -> dict[str, str]:
    """Returns the SHA-256 of every file under `folder`, by its relative path."""
    found = file_digests(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): found[path] for path in sorted(found)}


def bundle_digest(folder: Path) -> str:
    """Returns a digest of the whole bundle.

    Only the manifest is read, since it holds every other file's checksum.
    """
    return file_digest(folder / Manifest.FILE)


def verify(folder: Path) -> Manifest:
    """Returns a bundle's manifest, after checking every file against it. Raises InputError if one fails."""
    if not (folder / Manifest.FILE).is_file():
        raise InputError(f"{folder} is not a bundle: it has no {Manifest.FILE}.")
    manifest = Manifest.read(folder)
    if fault := damaged_file(folder, manifest.sha256):
        raise InputError(f"The bundle {folder} is damaged: {fault}. Copy it again.")
    return manifest


def damaged_file(folder: Path, sha256: Mapping[str, str]) -> str | None:
    """Returns a phrase that names a missing or changed file under `folder`, or None if there is none."""
    for name in sha256:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
            return f"it has no {name}"
    found = file_digests(map(folder.joinpath, sha256))
    for name in sha256:
        if found[folder / name] != sha256[name]:
            return f"{name} fails its checksum"
    return None
