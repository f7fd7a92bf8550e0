"""The Kubernetes manifests, as Kustomize builds them."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.infra.files import INFRA
from tests.processes import program

COMPONENTS = sorted(folder.name for folder in (INFRA / "kubernetes/components").iterdir())


def build(*components):
    """Every object, after the components have been switched on as docs/kubernetes.md says."""
    with tempfile.TemporaryDirectory() as folder:
        file = shutil.copytree(INFRA, Path(folder, "infra")) / "kubernetes/kustomization.yaml"
        chosen = {"components": [f"components/{name}" for name in components]}
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | chosen))
        return list(
            yaml.safe_load_all(subprocess.check_output([program("kubectl"), "kustomize", file.parent]))
        )


def of_kind(objects, kind):
    """The objects of one kind, by their names."""
    return {found["metadata"]["name"]: found for found in objects if found["kind"] == kind}


def pod_spec(objects, workload):
    return of_kind(objects, "StatefulSet")[f"ctrflow-{workload}"]["spec"]["template"]["spec"]
