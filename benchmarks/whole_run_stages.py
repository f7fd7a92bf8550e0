"""The process that `whole_run.py` times. It runs the config in its argument, and prints a line of JSON.

It runs under other checkouts too, in which a function may lie in another module, so it searches for them.
"""

import importlib
import json
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import ctrflow
from ctrflow.environment import skip_full_collections

NAMES = (
    *("Config", "resolve_config", "Source", "run_columns", "feature_columns", "split_data", "profile_data"),
    *("encode_data", "train_model", "build_caches", "export_bundle", "evaluate_bundle", "judge"),
)
stages: list[tuple[str, float, float, float, int, int]] = []


def find(*names: str) -> dict[str, Any]:
    """Imports the functions and classes of these names, from wherever this checkout defines them."""
    root, found = Path(ctrflow.__file__).parent, {}
    for path in root.rglob("*.py"):
        for name in set(re.findall(r"^(?:def|class) (\w+)", path.read_text(), re.MULTILINE)) & set(names):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            found[name] = getattr(importlib.import_module(module), name)
    return found


def timed(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    start, cpu = time.time(), sum(os.times()[:4])  # with that of worker processes
    result = function(*arguments)
    seconds, cpu = time.time() - start, sum(os.times()[:4]) - cpu
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    sizes = {(status := path.stat()).st_ino: status.st_size for path in home.rglob("*")}  # links count once
    stages.append((name, start, seconds, cpu, peak, sum(sizes.values()) - sum(one[-1] for one in stages)))
    return result


if __name__ == "__main__":
    skip_full_collections()  # as every ctrflow command does
    logging.basicConfig(format="%(relativeCreated)6d ms  %(message)s")
    logging.getLogger("ctrflow").setLevel(logging.INFO)
    home = Path(os.environ["CTRFLOW_HOME"])
    our = timed("imports", find, *NAMES, "replay_log", "preload", "profiling_meanwhile")
    config = our["resolve_config"](our["Config"].model_validate(json.loads(sys.argv[1])), Path())
    source = our["Source"].open(config.data, Path())
    meanwhile = [partial(our["preload"], config.train)] if "preload" in our else []
    split = timed("split", our["split_data"], source, our["run_columns"](config), *meanwhile)
    if getattr(config.features, "live", None):
        split = timed("replay", our["replay_log"], split, config)
    columns = our["feature_columns"](config.features, config.data)

    def encode() -> Any:
        with our.get("profiling_meanwhile", nullcontext)(split):
            return our["encode_data"](split, config.features, columns)

    shards, profile = timed("features", encode), timed("profile", our["profile_data"], split)
    weights = timed("train", our["train_model"], shards, config.model, config.train)
    caches = timed("cache", our["build_caches"], config, shards, weights)
    bundle = timed("export", our["export_bundle"], config, split, profile, shards, weights, caches)
    evaluation = timed("evaluate", our["evaluate_bundle"], bundle, split)
    champion = Path(shutil.copytree(bundle, home / "champion", copy_function=os.link))
    manifest = json.loads((champion / "manifest.json").read_text())
    (champion / "manifest.json").unlink()
    (champion / "manifest.json").write_text(json.dumps(manifest | {"name": "champion"}))
    verdict = timed("gate", our["judge"], bundle, champion, source, split, config.promotion)
    report = {
        "stages": stages,
        "auc": json.loads((evaluation / "evaluation.json").read_text())["metrics"]["auc"],
        "epochs": json.loads((weights / "training.json").read_text())["history"][-1]["epoch"],
        "verdict": verdict.outcome,
    }
    print(json.dumps(report))
