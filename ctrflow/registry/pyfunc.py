"""Wrapping a bundle as an MLflow model. Registered models import this module by name, so it cannot move."""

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
from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.model import Model
from ctrflow.bundle.scoring import Bundle

LOADER = "ctrflow_loader"  # the name of loader.py inside a model


def save_pyfunc(bundle: Path, scratch: Path, run_id: str) -> Path:
    """Writes the MLflow model for a bundle under `scratch`, and returns the model's folder.

    The bundle's own files are left out, since MLflow would copy them here only to copy them again.
    """
    from mlflow.models import Model as MlflowModel
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types.schema import AnyType, ColSpec, Schema

    # With concrete types MLflow would refuse rows that the encoder reads: an integer price, an id as
    # a number, a bag as a list. So the signature names the columns, and the encoder checks their values.
    signature = Manifest.read(bundle).signature
    needed = [column.name for column in signature.inputs]
    names = dict.fromkeys([*needed, *(column.name for column in signature.optional_inputs)])
    columns = [ColSpec(AnyType(), name, required=name in needed) for name in names]
    (scratch / "bundle").mkdir()  # MLflow keeps the folder's name
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example")  # an example would store a user's row
        save_model(
            str(scratch / "model"),
            loader_module=LOADER,
            code_paths=_write_code(scratch),
            data_path=str(scratch / "bundle"),
            mlflow_model=MlflowModel(artifact_path="model", run_id=run_id),
            signature=ModelSignature(Schema(list(columns)), Schema([ColSpec("float", SCORE)])),
            pip_requirements=[f"{name}=={version(name)}" for name in ("mlflow", *SCORING_PACKAGES)],
        )
    description = str(scratch / "model" / "MLmodel")
    model = MlflowModel.load(description)
    model.model_size_bytes = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    model.save(description)
    return scratch / "model"


def _write_code(scratch: Path) -> list[str]:
    """Writes the loader and an archive of ctrflow's source, which is on no package index. Returns their
    paths.
    """
    archive = scratch / "ctrflow.zip"
    archive.write_bytes(_zipped_source())
    loader = shutil.copyfile(Path(__file__).with_name("loader.py"), scratch / f"{LOADER}.py")
    return [str(archive), str(loader)]


@cache
def _zipped_source() -> bytes:
    root, zipped = Path(ctrflow.__file__).parent, io.BytesIO()
    # In a checkout some of the folders are links, which one recursive glob would not follow.
    folders = [folder for folder in root.iterdir() if folder.is_dir()]
    files = [
        *root.glob("*.py"),
        *(file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".binpb")),
    ]
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(files):
            archive.write(file, Path("ctrflow") / file.relative_to(root))
    return zipped.getvalue()


class _PyFunc:
    """The model that `mlflow.pyfunc.load_model` wraps."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """Returns the main task's [rows] scores, so that the answer has one shape in every version."""
        return self._model.predict(model_input)


def _load_pyfunc(data_path: str) -> _PyFunc:
    """Opens the bundle at `data_path` for MLflow, which fixes this function's name."""
    return _PyFunc(Model(Bundle(Path(data_path))))
