"""Registering distinct versions without training each one."""

import shutil

from ctrflow.bundle.manifest import Manifest
from ctrflow.registry.tracking import RunLog, register


def add_version(built, folder, number):
    bundle = shutil.copytree(built.bundle, folder / f"bundle-{number}", dirs_exist_ok=True)
    manifest = Manifest.read(bundle)
    manifest.model_copy(update={"model": manifest.model.model_copy(update={"cross_rank": number})}).write(
        bundle
    )
    return register("ads", bundle, RunLog({"n": number}, {}, [], {}, {}), auc=0.7, logloss=0.5)
