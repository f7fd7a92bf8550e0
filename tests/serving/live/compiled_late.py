"""Prints the functions that a worker compiles, or loads from its cache, only once events have come.

python -m tests.serving.live.compiled_late BUNDLE
"""

import gc
import sys
from pathlib import Path

import pyarrow as pa
from numba.core.registry import CPUDispatcher

from ctrflow.environment import home
from ctrflow.serving.runtime.commands import ModelVersion
from ctrflow.serving.runtime.loaded_models import ServedModel
from ctrflow.serving.settings import ServerSettings
from tests.news import DAYS
from tests.serving.live.stores import wait_for_events
from tests.serving.live.test_follower import post, scores


def compiled():
    functions = [one for one in gc.get_objects() if type(one) is CPUDispatcher]
    return {f"{one.__name__}{signature}" for one in functions for signature in one.signatures}


home().mkdir(exist_ok=True)
version = ModelVersion(name="news", version="1", folder=Path(sys.argv[1]))
model = ServedModel(version, ServerSettings(model="news"), home(), 0)
wait_for_events(model.bundle, model.follower)
before, log = compiled(), DAYS[1][::-1]
assert before
for rows in (log[:1], log[1:9], log):
    post(model.follower.store, model.bundle, rows, len(rows))
    scores(model.bundle)
if model.bundle.live.definitions.separate_clicks:
    post(model.follower.store, model.bundle, log.select(["request", "article", "clicked"]))
    scores(model.bundle)
assert model.bundle.live.state.newest == 1000 * log["shown_at"][0].as_py()
model.bundle.live.state.write(pa.BufferOutputStream())
sys.stdout.writelines(f"{name}\n" for name in sorted(compiled() - before))
