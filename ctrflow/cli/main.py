"""Running a command: logging, signals and the exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ctrflow.cli import commands
from ctrflow.cli.arguments import parse
from ctrflow.environment import DEFAULT_HOME, home, is_serving_install, skip_full_collections
from ctrflow.errors import CtrflowError, InputError
from ctrflow.progress_bars import close_bars, showing_bars
from ctrflow.warning_feed import feed_warnings_to_up

log = logging.getLogger(__name__)

TRAINING_COMMANDS = (commands.fit, commands.run, commands.retrain, commands.tune)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, prints any error that ctrflow can explain, and returns the exit status."""
    options = parse(arguments)
    with nullcontext() if options.get("as_json") else showing_bars():
        return _run(options)


def _run(options: dict[str, Any]) -> int:
    command = options.pop("command")
    skip_full_collections()
    _set_up_logging()
    signal.signal(signal.SIGINT, _interrupt)
    try:
        for config in options.get("configs") or filter(None, [options.get("config")]):
            _warn_of_another_home(config)
        if "TORCHELASTIC_RUN_ID" in os.environ and command in TRAINING_COMMANDS:
            from ctrflow.training.distributed.torchrun import lead_or_follow

            lead_or_follow(lambda: command(**options))
        else:
            command(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CtrflowError, OSError) as error:
        from ctrflow.data.sources.urls import without_secrets

        has_format_flags = "columns" in options  # `init` and `predict` take these in place of a config
        message = error.message("flags") if isinstance(error, InputError) and has_format_flags else str(error)
        print(f"ctrflow: {without_secrets(message)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except ModuleNotFoundError as error:
        if not is_serving_install():
            raise
        print(
            f"ctrflow: This command needs the package {error.name}, and this install has only what the model "
            "server needs. Run the command in the full image, or in a full install.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _warn_of_another_home(config: Path) -> None:
    """Warns if the config has another home folder beside it than the one in use.

    Run from the wrong folder, a monitor would find no champion, and so would never report drift.
    """
    beside = (config.parent / DEFAULT_HOME).resolve()
    if not os.environ.get("CTRFLOW_HOME") and beside.is_dir() and beside != home():
        log.warning("Warning: this uses %s, and not %s. Change folder, or set CTRFLOW_HOME.", home(), beside)


def _interrupt(number: int, frame: object) -> None:
    close_bars()
    os.write(2, b"\nStopping.\n")  # recording a run's end takes some seconds
    raise KeyboardInterrupt


def _set_up_logging() -> None:
    """Sends ctrflow's progress to stderr. Prefect's messages go to its API, and not to the terminal."""
    logger = logging.getLogger("ctrflow")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    feed_warnings_to_up()
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    # A user of Prefect has profiles in its usual home. For anyone else, Prefect must not create that folder.
    is_in_use = os.path.isdir(os.path.expanduser("~/.prefect"))  # noqa: PTH111, PTH112 (Path's may raise)
    if not (is_in_use or os.environ.get("PREFECT_API_URL")):
        os.environ.setdefault("PREFECT_HOME", str(home() / "prefect"))
