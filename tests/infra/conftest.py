import os
from contextlib import ExitStack

import pytest
from filelock import FileLock

from tests.infra.images import install_serving
from tests.infra.team import Team


@pytest.fixture(scope="session")
def serving_install(tmp_path_factory):
    """A fresh environment with what the serving image has. pytest-xdist's processes share one."""
    own = tmp_path_factory.getbasetemp()
    install = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "serving-install"
    with FileLock(install.with_suffix(".lock")):
        if not (install / "bin/ctrflow").exists():  # the last step makes it
            install_serving(install)
    return install


@pytest.fixture
def team(tmp_path, serving_install):
    """Compose's services, of which none has been started yet."""
    with ExitStack() as stack:
        yield Team(tmp_path, stack, serving_install)
