"""NVIDIA's Triton Inference Server as a local process, from the build that nvidia-pytriton ships."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from tests.processes import free_port, is_listening, running, wait_for

INSTALL = "pip install --no-deps nvidia-pytriton==0.7.0"


def find_triton():
    """Return the folder of Triton's build, or None if nvidia-pytriton is not installed."""
    try:
        return Path(distribution("nvidia-pytriton").locate_file("pytriton/tritonserver"))
    except PackageNotFoundError:
        return None


def _environment(folder):
    """Make a virtual environment without ctrflow and the training stack, and return its bin folder."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("ctrflow|torch|mlflow|prefect|polars|pandas", path.name):
            (packages / path.name).symlink_to(path)
    return folder / "bin"


@contextmanager
def triton_serving(repository, scratch):
    """Run Triton on a model repository, and yield its HTTP and gRPC addresses. Its files go to `scratch`."""
    root, backend = find_triton(), scratch / "backends/python"
    shutil.copytree(root / "backends/python", backend)
    stub = root / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
    shutil.copy(stub, backend)
    libraries = [root.parents[1] / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    environment = os.environ | {
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "PATH": f"{_environment(scratch / 'python')}:{os.environ['PATH']}",  # the stub ignores PYTHONPATH
    }
    http, grpc = free_port(), free_port()
    command = [root / "bin/tritonserver", "--model-repository", repository, "--allow-metrics", "false"]
    command += ["--backend-directory", backend.parent, "--exit-timeout-secs", 1]
    command += ["--http-address", "127.0.0.1", "--http-port", http]
    command += ["--grpc-address", "127.0.0.1", "--grpc-port", grpc]
    with (
        (log := scratch / "triton.log").open("w") as out,
        running(command, env=environment, stdout=out, stderr=subprocess.STDOUT, cwd=scratch) as process,
    ):
        wait_for(lambda: is_listening(http) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield f"127.0.0.1:{http}", f"127.0.0.1:{grpc}"
