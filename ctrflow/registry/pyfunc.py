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
from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.model import Model
from ctrflow.bundle.scoring import Bundle

LOADER = "ctrflow_loader"  # the name of loader.py inside a model


def save_pyfunc(bundle: Path, scratch: Path, run_id: str) -> Path:
    """Write the model, all but its bundle, which MLflow would copy here only to copy it again."""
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
        warnings.filterwarnings("ignore", ".*An input example")  # it would copy a user's row into the model
        save_model(
            str(scratch / "model"),
            loader_module=LOADER,
            code_paths=_write_code(scratch),
            data_path=str(scratch / "bundle"),
            mlflow_model=MlflowModel(artifact_path="model", run_id=run_id),
            signature=ModelSignature(Schema(list(columns)), Schema([ColSpec("float", SCORE)])),
            pip_requirements=[f"{name}=={version(name)}" for name in ("mlflow", *SCORING_PACKAGES)],
        )
    model = MlflowModel.load(described := str(scratch / "model" / "MLmodel"))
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
    files = [
        *root.glob("*.py"),
        *(file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".binpb")),
    ]
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(files):
            archive.write(file, Path("ctrflow") / file.relative_to(root))
    return zipped.getvalue()


class _PyFunc:
    """What MLflow calls.

    It gives the main task's score, so a caller's answer has one shape in every version.
    """

    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        return self._model.predict(model_input)


def _load_pyfunc(data_path: str) -> _PyFunc:
    return _PyFunc(Model(Bundle(Path(data_path))))
