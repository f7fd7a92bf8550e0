"""What the Dockerfiles install and set, without a container engine."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.infra.files import INFRA
from tests.processes import missing

ROOT = INFRA.parent
DOCKERFILES = {"ctrflow": INFRA / "Dockerfile", "ctrflow-serving": INFRA / "serving.Dockerfile"}


def instructions(image):
    """Each instruction of an image's Dockerfile, as its keyword and the rest."""
    lines = DOCKERFILES[image].read_text().replace("\\\n", "").splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line and not line.startswith("#")]


def variables(image):
    return dict(pair.split("=") for key, text in instructions(image) if key == "ENV" for pair in text.split())


def install_serving(install):
    """Follows the serving image's build stage, with the folder `install` in place of /opt/ctrflow."""
    steps = instructions("ctrflow-serving")
    first, second = (number for number, (keyword, _) in enumerate(steps) if keyword == "FROM")
    environment = os.environ | {"PYTHONPATH": ""}
    with tempfile.TemporaryDirectory() as folder:
        _require_index(folder)
        context, source = _build_context(Path(folder, "context")), Path(folder, "source")
        for keyword, text in steps[first + 1 : second]:
            text = text.replace("/source", str(source)).replace("/opt/ctrflow", str(install))
            command = {"COPY": f"mkdir -p {text.split()[-1]} && cp -RP {text}", "RUN": text}[keyword]
            command = command.replace("python3.11 -m", f"{sys.executable} -m")
            subprocess.run(command, shell=True, check=True, cwd=context, env=environment)


def _require_index(folder):
    download = ["download", "--no-deps", "--no-cache-dir", "--retries=1", "--timeout=15", "--dest", folder]
    if subprocess.run([sys.executable, "-m", "pip", *download, "tenacity"], capture_output=True).returncode:
        missing("pip reaches no package index")


def _build_context(folder):
    """Copies what .dockerignore lets through."""
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            (copy := folder / line[1:]).parent.mkdir(parents=True, exist_ok=True)
            if (original := ROOT / line[1:]).is_dir():
                shutil.copytree(original, copy, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(original, copy)
    return folder
