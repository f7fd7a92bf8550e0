"""The steps of `ctrflow up` that import MLflow or torch: preparing the registry, deploying, noting crashes.

Each step runs this module in a process that then ends, so that `ctrflow up` does not hold that memory for
good. The process prints its progress to stderr, and one `StepResult` to stdout.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path

from ctrflow.environment import skip_full_collections
from ctrflow.errors import CtrflowError, InputError
from ctrflow.flows.catalogue import POOL
from ctrflow.records import Record

# An MLflow server that is down must not hold up the other services.
_MLFLOW_FAILS_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class StepResult(Record):
    """What a step's process reports."""

    error: str | None = None
    is_bad_input: bool = False  # whether `error` is that of an InputError
    with_champion: tuple[str, ...] = ()  # names of models
    runs_page: str = ""  # the fragment of the address of their runs in MLflow's UI, if MLflow answered


def prepare_registry(names: Iterable[str], environment: Mapping[str, str]) -> StepResult:
    """Create the registry's tables and the experiments of the models `names`, and find their champions."""
    return _run("registry", names, environment)


def deploy(configs: Iterable[Path], environment: Mapping[str, str]) -> None:
    """Deploy the flows of these configs, as `ctrflow deploy` does."""
    _run("deploy", map(str, configs), environment)


def note_crashes(names: Iterable[str], environment: Mapping[str, str]) -> None:
    """Note the crashed runs of the models `names` in the registry, so that their status pages show them."""
    _run("crashes", names, environment)


def _run(step: str, arguments: Iterable[str], environment: Mapping[str, str]) -> StepResult:
    command = [sys.executable, "-P", "-m", __name__, step, *arguments]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)
    if done.returncode:
        raise CtrflowError(f"The {step} step ended with status {done.returncode}. See its output above.")
    if (result := StepResult.model_validate_json(done.stdout)).error:
        raise (InputError if result.is_bad_input else CtrflowError)(result.error)
    return result


def _prepare_registry(names: list[str]) -> StepResult:
    from ctrflow.registry.client import create_tables
    from ctrflow.registry.experiments import runs_page
    from ctrflow.registry.versions import open_model

    def has_champion(name: str) -> bool:
        with suppress(CtrflowError), open_model(name) as model:  # a model server outlasts an outage
            return model.alias() is not None
        return False

    os.environ |= _MLFLOW_FAILS_FAST
    create_tables()
    page = ""
    with suppress(CtrflowError):  # the link then leads to MLflow's first page
        page = runs_page(names)
    return StepResult(with_champion=tuple(filter(has_champion, names)), runs_page=page)


def _deploy(configs: list[str]) -> StepResult:
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"  # stderr is the user's terminal
    from ctrflow.flows.launch import deploy_configs

    deploy_configs(list(map(Path, configs)), POOL)
    return StepResult()


def _note_crashes(names: list[str]) -> StepResult:
    from ctrflow.flows import crashes

    os.environ |= _MLFLOW_FAILS_FAST
    for name in names:
        crashes.note_crashes(name)
    return StepResult()


def _main(step: str, *arguments: str) -> None:
    skip_full_collections()
    logger = logging.getLogger("ctrflow")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        with redirect_stdout(sys.stderr):
            steps = {"registry": _prepare_registry, "deploy": _deploy, "crashes": _note_crashes}
            result = steps[step](list(arguments))
    except (CtrflowError, OSError) as error:
        result = StepResult(error=str(error), is_bad_input=isinstance(error, InputError))
    print(result.model_dump_json())


if __name__ == "__main__":
    _main(*sys.argv[1:])
