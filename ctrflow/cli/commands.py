"""The commands. Each imports what it needs when it runs, and its docstring is its help."""

import json
import logging
import sys
from pathlib import Path

import ctrflow
from ctrflow.cli import summary

log = logging.getLogger(__name__)


def demo(as_json: bool) -> None:
    """Run the whole pipeline on real MovieLens ratings."""
    from ctrflow.cli.demo import CONFIG, write_demo

    log.info("%-9s MovieLens ratings (GroupLens Research, for non-commercial use)", "preparing")
    folder = write_demo()
    run(folder / CONFIG, as_json)
    if not as_json:
        print(summary.next_steps(folder))


def run(config: Path, as_json: bool) -> None:
    """Run the pipeline once."""
    result = ctrflow.run(config)
    print(result.model_dump_json() if as_json else summary.of_run(result))


def predict(model: str, file: Path, output: Path | None) -> None:
    """Score a file: CSV with a score column, one line for each row."""
    from ctrflow.cli.scores import replacing, write_scores

    bundle = ctrflow.load(model)
    if output is None:
        write_scores(bundle, file, sys.stdout)
    else:
        with replacing(output, source=file) as out:
            write_scores(bundle, file, out)


def serve(model: str, port: int) -> None:
    """Serve a model over HTTP on loopback. A name follows its champion."""
    from ctrflow.serving import server

    server.serve(model, port)


def status(name: str, as_json: bool) -> None:
    """List a model's versions, and show its champion."""
    from ctrflow.registry.versions import open_model

    with open_model(name) as model:
        champion, versions = model.alias(), model.versions()
    if as_json:
        print(
            json.dumps(
                {
                    "name": name,
                    "champion": champion,
                    "versions": [v.model_dump(mode="json") for v in versions],
                }
            )
        )
    else:
        print(summary.of_versions(name, champion, versions))


def promote(name: str, version: int) -> None:
    """Make a version the champion, without the gate."""
    from ctrflow.registry.versions import open_model

    with open_model(name) as model:
        model.promote(version)
    print(f"Version {version} is the champion of {name}.")


def rollback(name: str) -> None:
    """Return to the previous champion."""
    from ctrflow.registry.versions import open_model

    with open_model(name) as model:
        print(f"Version {model.rollback()} is the champion of {name} again.")
