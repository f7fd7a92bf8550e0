"""The commands. Each imports what it needs when it runs, and its docstring is its help."""

import json
import logging
import re
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import ctrflow
from ctrflow.cli import summary

if TYPE_CHECKING:
    from ctrflow.config.data import FileFormat
    from ctrflow.records import Record

log = logging.getLogger(__name__)

R = TypeVar("R", bound="Record")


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


def init(data: str, label: str, positive: list[str] | None, output: Path | None, **form: object) -> None:
    """Look at the data, and write a commented config that runs as it is."""
    from ctrflow.cli.init import draft_config

    if output and (output.exists() or not output.parent.is_dir()):
        cause = "exists, and may hold your edits" if output.exists() else "is in a folder that does not exist"
        raise ctrflow.InputError(f"{output} {cause}. Give -o another name.")
    text = draft_config(data, label, positive, _file_format({}, form), output.parent if output else Path())
    if output:
        output.write_text(text, encoding="utf-8")
        log.info("Wrote %s. Read it, then: ctrflow run %s", output, shlex.quote(str(output)))
    else:
        sys.stdout.buffer.write(text.encode())


def predict(model: str, file: str, output: Path | None, **form: object) -> None:
    """Score a file: CSV with a score column, one line for each row."""
    from ctrflow.cli.scores import replacing, write_scores
    from ctrflow.data.locations import find_files

    files, bundle = find_files(file, Path()), ctrflow.load(model)
    as_in_training = bundle._manifest.data.file_format.model_dump()
    with replacing(output, files) if output else nullcontext(sys.stdout) as out:
        write_scores(bundle, files, _file_format(as_in_training, form), out)


def serve(**flags: object) -> None:
    """Serve a model over HTTP and gRPC. A name follows its champion."""
    from ctrflow.serving import supervisor
    from ctrflow.serving.settings import ServerSettings

    supervisor.serve(_from_flags(ServerSettings, {}, flags))


def export(model: str, to: str, output: Path) -> None:
    """Write a model repository for Triton Inference Server, which takes raw values."""
    from ctrflow.serving.triton_export import export_to_triton

    folder = export_to_triton(model, output)
    print(f"Wrote {folder}. Install its requirements.txt in Triton's Python, then:")
    print(f"  tritonserver --model-repository {shlex.quote(str(output))}")


def status(name: str, as_json: bool) -> None:
    """List a model's versions, and show its champion and its challenger."""
    from ctrflow.registry.versions import CHALLENGER, open_model

    with open_model(name) as model:
        champion, challenger, versions = model.alias(), model.alias(CHALLENGER), model.versions()
    if as_json:
        listed = [version.model_dump(mode="json") for version in versions]
        print(json.dumps({"name": name, "champion": champion, "challenger": challenger, "versions": listed}))
    else:
        print(summary.of_versions(name, champion, challenger, versions))


def promote(name: str, version: int, challenger: bool) -> None:
    """Make a version the champion: approve the challenger, or go past the gate."""
    from ctrflow.registry.versions import open_model

    with open_model(name) as model:
        if challenger:
            model.make_challenger(version)
        else:
            model.promote(version)
    print(f"Version {version} is the {'challenger' if challenger else 'champion'} of {name}.")


def rollback(name: str, challenger: bool) -> None:
    """Return to the previous champion."""
    from ctrflow.registry.versions import CHALLENGER, open_model

    with open_model(name) as model:
        if not challenger:
            print(f"Version {model.rollback()} is the champion of {name} again.")
        elif version := model.alias(CHALLENGER):
            model.withdraw_challenger(version, "withdrawn by hand as the challenger")
            print(f"Version {version} is no longer the challenger of {name}.")
        else:
            raise ctrflow.InputError(f"{name} has no challenger to withdraw. See: ctrflow status {name}")


def _file_format(defaults: dict[str, object], flags: dict[str, object]) -> "FileFormat":
    from ctrflow.config.data import FileFormat

    return _from_flags(FileFormat, defaults, flags)


def _from_flags(kind: type[R], defaults: dict[str, object], flags: dict[str, object]) -> R:
    from pydantic import ValidationError

    from ctrflow.config.loading import explain

    try:
        return kind.model_validate(defaults | {key: v for key, v in flags.items() if v is not None})
    except ValidationError as error:
        message = re.sub(r"^[a-z_]+(?=:)", lambda key: "--" + key[0].replace("_", "-"), explain(error))
        raise ctrflow.InputError(message) from None
