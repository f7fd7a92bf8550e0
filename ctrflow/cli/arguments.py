"""The command line's parser, with each command's arguments and flags."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ctrflow import __version__
from ctrflow.cli import commands
from ctrflow.flows.catalogue import POOL

_MODEL = "a registered name, name@alias, name/version or a bundle folder"
_DATA = "CSV, JSON Lines, Parquet, ORC or Arrow: a file, folder, quoted glob, URL or Delta Lake table"
_REPLAY = "count the rows as events too, as training does; they need times and labels"


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Parses a command line, or exits with status 2.

    The result has the function to call under `command`, and that function's keyword arguments.
    """
    top = build_parser()
    known, extra = top.parse_known_args(arguments)
    if extra:
        from ctrflow.data.sources.urls import without_secrets

        hint = ". Put quotes around a glob" if all(Path(word).exists() for word in extra) else ""
        if known.command is commands.rollback and extra[0].isdigit():
            hint = f". To go to a certain version: ctrflow promote {known.name} {extra[0]}"
        top.error(f"unrecognized arguments: {' '.join(map(without_secrets, extra[:5]))}{hint}")
    return vars(known)


class _Command(argparse.ArgumentParser):
    """A command's parser, which takes an optional argument after a flag: `promote ads --challenger 2`."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_parsing:  # the intermixed parser calls this
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        return self.parse_known_intermixed_args(args, namespace)


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands. Each command's help is its function's docstring."""
    parser = argparse.ArgumentParser(
        prog="ctrflow",
        description="From click logs to a served click-through-rate model.",
        epilog="State lives in $CTRFLOW_HOME (default ./.ctrflow).",
    )
    parser.add_argument("--version", action="version", version=f"ctrflow {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)

    def add(command: Callable[..., None], json: bool = False) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            command.__name__.replace("_", "-"), help=command.__doc__, description=command.__doc__
        )
        subparser.set_defaults(command=command)
        if json:
            subparser.add_argument(
                "--json", dest="as_json", action="store_true", help="print one JSON object"
            )
        return subparser

    add(commands.demo, json=True)
    _add_init(add(commands.init))
    _add_flows(add)
    _add_plan(add(commands.plan, json=True))
    _add_scoring(add)
    _add_live(add)
    _add_registry(add)
    _add_stack(add)
    return parser


def _add_init(init: argparse.ArgumentParser) -> None:
    init.add_argument("data", metavar="DATA", help=_DATA)
    init.add_argument(
        "--label",
        metavar="COLUMN",
        required=True,
        action="append",
        help="the column to predict; repeat it for several, with the main one first",
    )
    init.add_argument(
        "--positive",
        metavar="VALUE",
        action="append",
        help="a value of the main label that is a click, or a test such as '>=4'; may be repeated",
    )
    init.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="write the config here, and name the model after it"
    )
    _add_file_format(init)


def _add_plan(plan: argparse.ArgumentParser) -> None:
    plan.add_argument("config", metavar="CONFIG", type=Path, help="a YAML file")
    plan.add_argument("--retrain", action="store_true", help="plan the next retrain, not a run from scratch")
    other = plan.add_argument_group("hardware to plan for, in place of this machine's").add_argument
    other("--gpus", metavar="N", type=count, help="the number of GPUs on all machines together")
    other("--gpu-memory", metavar="GB", type=gigabytes, help="the memory of each GPU")
    other("--host-memory", metavar="GB", type=gigabytes, help="the memory of each machine")
    other("--machines", metavar="N", type=count, help="the number of machines; default 1")
    other("--processes", metavar="N", type=count, help="the training processes, in place of train.processes")


def _add_scoring(add: Callable[..., argparse.ArgumentParser]) -> None:
    predict = add(commands.predict)
    predict.add_argument("model", metavar="MODEL", help=_MODEL)
    predict.add_argument("file", metavar="FILE", help=_DATA)
    predict.add_argument("-o", "--output", metavar="OUT", type=Path, help="write the CSV here, not to stdout")
    predict.add_argument("--replay", action="store_true", help=_REPLAY)
    predict.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default cpu")
    _add_file_format(predict)
    serve = add(commands.serve)
    serve.add_argument("model", metavar="MODEL", help=_MODEL)
    _add_server(serve, "worker processes; default one for each core, at most 8; on a GPU, 1")
    serve.add_argument("--grpc-port", metavar="N", type=port, help="default the next port, or a free one")
    serve.add_argument("--wait", action="store_true", help="wait for a first champion, rather than fail")
    serve.add_argument(
        "--request-log", metavar="DIR", type=Path, help="write requests and their scores here, as Parquet"
    )
    serve.add_argument(
        "--log-percent", metavar="PERCENT", type=percent, help="the share of requests to log; default 100"
    )
    serve.add_argument(
        "--traffic",
        metavar="DIR",
        type=Path,
        help="keep the traffic history here; default CTRFLOW_HOME/traffic",
    )
    export = add(commands.export)
    export.add_argument("model", metavar="MODEL", help=_MODEL)
    export.add_argument("--to", choices=["triton"], required=True)
    export.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("model_repository"),
        help="default model_repository",
    )


def _add_live(add: Callable[..., argparse.ArgumentParser]) -> None:
    ingest, erase = add(commands.ingest, json=True), add(commands.erase)
    for parser in (ingest, erase):
        parser.add_argument("config", metavar="CONFIG", type=Path, help="a YAML file")
    ingest.add_argument("data", metavar="DATA", nargs="?", help=f"{_DATA}; default data.path")
    ingest.add_argument("--watch", action="store_true", help="keep running, and feed each file as it comes")
    erase.add_argument("column", metavar="COLUMN", help="a column that a counter or a history is keyed by")
    erase.add_argument("values", metavar="VALUE", nargs="+", help="the values to forget")


def _add_registry(add: Callable[..., argparse.ArgumentParser]) -> None:
    add(commands.status, json=True).add_argument("name", metavar="NAME")
    promote = add(commands.promote)
    promote.add_argument("name", metavar="NAME")
    promote.add_argument(
        "version",
        metavar="VERSION",
        type=int,
        nargs="?",
        help="default the challenger that waits for approval",
    )
    promote.add_argument(
        "--challenger", action="store_true", help="make it the challenger instead, for a shadow or a canary"
    )
    rollback = add(commands.rollback)
    rollback.add_argument("name", metavar="NAME")
    rollback.add_argument("--challenger", action="store_true", help="withdraw the challenger instead")


def _add_flows(add: Callable[..., argparse.ArgumentParser]) -> None:
    def add_flow(command: Callable[..., None]) -> Callable[..., object]:
        parser = add(command, json=True)
        parser.add_argument("config", metavar="CONFIG", type=Path, help="a YAML file")
        return parser.add_argument

    add_flow(commands.fit)(
        "-o",
        "--output",
        metavar="FOLDER",
        type=Path,
        required=True,
        help="a new folder for the model and its config",
    )
    add_flow(commands.run)
    add_flow(commands.retrain)
    add_flow(commands.tune)("--trials", metavar="N", type=count, help="default tune.trials, or 20")
    add_flow(commands.monitor)
    score = add_flow(commands.score)
    score("data", metavar="DATA", nargs="?", help=f"{_DATA}; default score.path")
    score("-o", "--output", metavar="OUT", help="a Parquet file or URL; default score.output")
    score("--keep", metavar="A,B", type=lambda names: names.split(","), help="columns of ids to copy")
    score("--replay", action="store_true", help=_REPLAY)
    score("--device", choices=["cpu", "cuda"], help="default score.device, which is cpu")
    score("--version", metavar="N", type=count, help="default the champion")
    add_flow(commands.refresh_cache)
    add_flow(commands.clean)("--dry-run", action="store_true", help="only say what would be deleted")


def _add_stack(add: Callable[..., argparse.ArgumentParser]) -> None:
    up, deploy = add(commands.up), add(commands.deploy)
    for parser in (up, deploy):
        parser.add_argument("configs", metavar="CONFIG", type=Path, nargs="+", help="YAML files")
    up.add_argument("--prefect-port", metavar="N", type=port, default=4200, help="default 4200")
    up.add_argument("--mlflow-port", metavar="N", type=port, default=5000, help="default 5000")
    _add_server(up, "worker processes of each model server; default 1")
    deploy.add_argument("--pool", metavar="NAME", default=POOL, help=f"the work pool; default {POOL}")


def _add_server(parser: argparse.ArgumentParser, workers: str) -> None:
    """Adds the flags that `serve` and `up` share. `workers` is the help of --workers."""
    add = parser.add_argument
    add(
        "--host",
        metavar="ADDRESS",
        help="the model server's address; default 127.0.0.1; others need $CTRFLOW_TOKEN or --no-auth",
    )
    add("--no-auth", action="store_true", help="let other machines call the model server without a token")
    add("--port", metavar="N", type=port, help="default 8000; 0 picks a free one")
    add("--device", choices=["cpu", "cuda"], help="default cpu")
    add(
        "--gpu-percent",
        metavar="PERCENT",
        type=percent,
        help="keep the tables in host memory, and this much of their size on the GPU",
    )
    add(
        "--cache",
        choices=["auto", "measure", "on", "off"],
        help="whether to read partial sums; auto, the default, follows the pipeline; measure times them here",
    )
    add("--workers", metavar="N", type=int, help=workers)
    add("--max-wait", metavar="MS", type=float, help="answer 503 when the queue is longer; default 1000")
    add = parser.add_argument_group("trying the version at the challenger alias").add_argument
    add(
        "--shadow",
        metavar="PERCENT",
        type=percent,
        help="the challenger also scores this share of requests, only for the metrics and the log",
    )
    add("--canary", metavar="PERCENT", type=percent, help="the challenger answers this share of routing keys")
    add("--canary-key", metavar="COLUMN", help="the key of requests without an X-Routing-Key header")
    add(
        "--max-slowdown",
        metavar="TIMES",
        type=float,
        help="withdraw a challenger this many times slower than the champion; default 3",
    )


def _add_file_format(parser: argparse.ArgumentParser) -> None:
    table = parser.add_argument_group("a table in place of files").add_mutually_exclusive_group()
    table.add_argument(
        "--query", metavar="SQL", help="read this query's rows; give the database's URL in place of the files"
    )
    table.add_argument(
        "--catalog",
        metavar="NAME",
        help="read from this Iceberg catalog; give the table's name in place of the files",
    )
    group = parser.add_argument_group("how the files are written, as in a config's data section")
    group.add_argument("--format", help="criteo for Criteo's layout, or nvtabular; others are recognised")
    group.add_argument(
        "--columns",
        metavar="A,B",
        type=lambda names: names.split(","),
        help="the column names, if there is no header",
    )
    group.add_argument("--separator", metavar="TEXT", help="the text between cells")
    group.add_argument("--quoting", metavar="STYLE", help="how quotes are escaped: double, backslash or none")
    group.add_argument(
        "--encoding", metavar="NAME", help="the encoding of text that is not UTF-8, such as cp1252"
    )
    group.add_argument("--decimal", metavar="MARK", help="a point or a comma, where 1.234 could mean either")
    group.add_argument("--skip-rows", metavar="N", type=int, help="the number of lines above the table")


def port(text: str) -> int:
    """Reads a port number. Like the readers below, it is named for argparse's message about a bad value."""
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


def count(text: str) -> int:
    """Reads a whole number of at least 1."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def gigabytes(text: str) -> int:
    """Reads a size such as 80 or 80GB, and returns it in bytes."""
    if not 0 < (size := float(text.upper().removesuffix("GB"))) < 1e9:
        raise ValueError(text)
    return int(size * 1e9)


def percent(text: str) -> float:
    """Reads a percentage such as 5 or 5%."""
    return float(text.removesuffix("%"))
