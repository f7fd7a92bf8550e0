"""The registered model, for those who have MLflow and not ctrflow."""

import json
import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import ctrflow
from ctrflow.registry.versions import open_model
from tests.registry.versions import add_version
from tests.synthetic import click_log

# Without `site`, no editable install of ctrflow is found. Modules that are None cannot be imported.
SCORE = """
import importlib.util, json, sys
model, packages, missing, rows = json.load(sys.stdin)
sys.path += packages
sys.modules.update(dict.fromkeys(missing))
assert importlib.util.find_spec("ctrflow") is None
import mlflow.pyfunc, pandas
print(mlflow.pyfunc.load_model(model, suppress_warnings=True).predict(pandas.DataFrame(rows)).tolist())
"""


def installed_with(requirements):
    """The names of the packages that pip would install for these requirements."""
    found, waiting = set(), [Requirement(line) for line in requirements]
    while waiting:
        if (name := canonicalize_name((requirement := waiting.pop()).name)) not in found:
            found.add(name)
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            needs = map(Requirement, requires(name) or [])
            waiting += [need for need in needs if not need.marker or any(map(need.marker.evaluate, extras))]
    return found


def test_it_scores_with_nothing_but_its_own_requirements(built, tmp_path):
    add_version(built, tmp_path, 1)
    with open_model("ads") as model:
        folder = model.bundle(1).parents[1]
    allowed = installed_with((folder / "requirements.txt").read_text().split())
    missing = [
        module
        for module, packages in packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, packages)) and module != "ctrflow"
    ]
    assert {"torch", "prefect", "polars"} <= set(missing)
    # Links to the installed packages, but for ctrflow, which need not be an editable install.
    (packages := tmp_path / "packages").mkdir()
    for path in Path(np.__file__).parents[1].iterdir():
        if not path.name.startswith("ctrflow"):
            (packages / path.name).symlink_to(path)

    rows = click_log(5).to_pylist()
    order = json.dumps([str(folder), [str(packages)], missing, rows])
    done = subprocess.run([sys.executable, "-IS", "-c", SCORE], input=order, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), ctrflow.load("ads/1").predict(rows), atol=1e-6)
