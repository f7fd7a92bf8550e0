"""A bundle as an MLflow model. Registered models import this module by its name, so it cannot move."""

import io
import shutil
import warnings
import zipfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import ctrflow
from ctrflow.bundle.format.manifest import SCORING_PACKAGES, Manifest
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.side_tables import own_columns
from ctrflow.features.state import STATE, FittedFeatures

LOADER = "ctrflow_loader"  # the name of loader.py inside a model


def save_pyfunc(bundle: Path, scratch: Path, run_id: str) -> Path:
    """Write the model, all but its bundle, which MLflow would copy here only to copy it again."""
    from mlflow.models import Model, ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types.schema import AnyType, ColSpec, Schema

    # With concrete types MLflow would refuse rows that the encoder reads: an integer price, an id as
    # a number, a bag as a list. So the signature names the columns, and the encoder checks their values.
    carried = [table for table in Manifest.read(bundle).data.side_tables if table.bundle]
    needed = [column.name for column in own_columns(FittedFeatures.read(bundle / STATE).columns, carried)]
    names = dict.fromkeys([*needed, *(column.name for table in carried for column in table.columns)])
    columns = [ColSpec(AnyType(), name, required=name in needed) for name in names]
    (scratch / "bundle").mkdir()  # MLflow keeps the folder's name
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example")  # it would copy a user's row into the model
        save_model(
            str(scratch / "model"),
            loader_module=LOADER,
            code_paths=_write_code(scratch),
            data_path=str(scratch / "bundle"),
            mlflow_model=Model(artifact_path="model", run_id=run_id),
            signature=ModelSignature(Schema(list(columns)), Schema([ColSpec("float", "score")])),
            pip_requirements=[f"{name}=={version(name)}" for name in ("mlflow", *SCORING_PACKAGES)],
        )
    model = Model.load(described := str(scratch / "model" / "MLmodel"))
    model.model_size_bytes = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    model.save(described)
    return scratch / "model"


def _write_code(scratch: Path) -> list[str]:
    """Write the loader and an archive of ctrflow's source, which is on no package index."""
    (archive := scratch / "ctrflow.zip").write_bytes(_zipped_source())
    loader = shutil.copyfile(Path(__file__).with_name("loader.py"), scratch / f"{LOADER}.py")
    return [str(archive), str(loader)]


@cache
def _zipped_source() -> bytes:
    root, zipped = Path(ctrflow.__file__).parent, io.BytesIO()
    # In a checkout some of the folders are links, which one recursive glob would not follow.
    folders = [folder for folder in root.iterdir() if folder.is_dir()]
    files = [*root.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(files):
            archive.write(file, Path("ctrflow") / file.relative_to(root))
    return zipped.getvalue()


class _PyFunc:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        return self._bundle.predict(model_input)


def _load_pyfunc(data_path: str) -> _PyFunc:
    return _PyFunc(Bundle(Path(data_path)))
