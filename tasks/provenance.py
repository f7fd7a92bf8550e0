"""Tags that say where an MLflow run came from: the flow run, the config, and the code."""

import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from prefect.runtime import flow_run

import ctrflow
from ctrflow.stages import digest, file_digest
from ctrflow.tasks.links import flow_run_url
from ctrflow.tasks.pipelines import Pipeline

FLOW_RUN = "ctrflow.prefect_flow_run"  # the tag of an MLflow run that holds its flow run's id


def provenance(pipeline: Pipeline | None) -> dict[str, str]:
    """Returns the tags for an MLflow run that the current flow run makes."""
    tags = {
        FLOW_RUN: str(flow_run.id),
        "mlflow.note.content": f"Made by the Prefect run [{flow_run.flow_name}]({flow_run_url()}).",
        "ctrflow.flow": str(flow_run.flow_name),
        "ctrflow.version": ctrflow.__version__,
        "ctrflow.code": _code(),
    }
    if pipeline:
        tags |= {"mlflow.source.name": str(pipeline.path), "ctrflow.config": digest(pipeline.written)}
        with suppress(OSError, subprocess.SubprocessError):  # there may be no git, or no repository
            command = ["git", "-C", str(pipeline.base), "rev-parse", "HEAD"]
            tags["mlflow.source.git.commit"] = subprocess.check_output(
                command, stderr=subprocess.DEVNULL, text=True, timeout=10
            ).strip()
    return tags


@cache
def _code() -> str:
    """Returns the digest of ctrflow's source, which tells two commits of one release apart."""
    root = Path(ctrflow.__file__).parent
    files = [
        *root.glob("*.py"),
        *(file for folder in root.iterdir() if folder.is_dir() for file in folder.rglob("*.py")),
    ]
    return digest({file.relative_to(root).as_posix(): file_digest(file) for file in sorted(files)})
