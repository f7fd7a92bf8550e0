"""docs/public.md is a promise. These tests fail when something on it goes."""

import argparse
import inspect
import os
import pkgutil
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import grpc
import pytest
from pydantic import BaseModel

import ctrflow
from ctrflow.bundle.model import Model
from ctrflow.cli.arguments import build_parser
from ctrflow.config.model import ARCHITECTURES, HUGECTR, all_options
from ctrflow.config.schema import Config
from ctrflow.config.values import Duration
from ctrflow.experiments.comparison_table import Comparison
from ctrflow.experiments.experiment import Experiment
from ctrflow.flows.catalogue import FLOWS
from ctrflow.registry.versions import Version
from ctrflow.serving.live.commands import LiveStatus
from ctrflow.serving.live.ingest import IngestResult
from ctrflow.tasks import results
from ctrflow.tasks.monitor_result import MonitorResult
from ctrflow.tasks.training_summary import TrainingSummary
from ctrflow.training.planner.plan import Plan
from tests.processes import call, serving
from tests.stored.examples import EVENTS, ROWS, STORED

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/public.md").read_text()


def section(title):
    return re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE)[1]


def listed(title):
    """The lines of a section's block. One that is indented by eight goes on from the line above."""
    block = re.search(r"```text\n(.*?)```", section(title), re.DOTALL)[1]
    return [re.sub(r"(?<=\S) +", " ", line) for line in re.sub(r"\n {8}", " ", block).splitlines() if line]


def signature(thing):
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(bare))


def members(kind):
    own = (name for base in kind.__mro__ if base.__module__.startswith("ctrflow") for name in vars(base))
    for name in dict.fromkeys(name for name in own if not name.startswith("_") and name != "extra_repr"):
        if callable(member := getattr(kind, name)) or isinstance(member, property):
            yield f"    .{name}{signature(member)}"


def python_names():
    for package in ("ctrflow", "ctrflow.kernels", "ctrflow.cache"):
        for name in pkgutil.resolve_name(package).__all__:
            thing = pkgutil.resolve_name(f"{package}:{name}")
            is_made_by_fit = hasattr(thing, "fit")
            yield f"{package}.{name}{'' if is_made_by_fit else signature(thing)}"
            thing = {ctrflow.load: Model, ctrflow.fit: Experiment, ctrflow.compare: Comparison}.get(
                thing, thing
            )
            if inspect.isclass(thing) and not issubclass(thing, Exception):  # errors are only for catching
                yield from members(thing)


def commands():
    (parsers,) = (
        action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for name, parser in parsers.choices.items():
        words = [name]
        for action in sorted(parser._actions[1:], key=lambda action: bool(action.option_strings)):
            word = "/".join(action.option_strings) or action.metavar + "…" * (action.nargs == "+")
            word += f"({'|'.join(action.choices)})" if action.choices else ""
            words.append(word if action.required else f"[{word}]")
        yield " ".join(words)


def within(kind):
    yield kind
    for inner in get_args(kind):
        yield from within(inner)


def keys(kind, path=""):
    """A line for the class, and for each below it."""
    words, below, fields = [], [], dict(kind.model_fields)
    for options in all_options().values() if path == "model" else ():
        fields |= options.model_fields
    for key, field in fields.items():
        kinds = list(within(field.annotation))
        choices = [value for one in kinds if get_origin(one) is Literal for value in get_args(one)]
        choices = [*ARCHITECTURES, HUGECTR] if (path, key) == ("model", "type") else choices
        words.append(f"{key}({'|'.join(map(str, choices))})" if choices else key)
        for one in kinds:
            if inspect.isclass(one) and issubclass(one, BaseModel) and not issubclass(one, Duration):
                below += keys(one, f"{path}.{key}".strip("."))
    return [" ".join([f"{path or 'top'}:", *(word for word in words if word != "resolved")]), *below]


def flows():
    for flow in (pkgutil.resolve_name(entry.path) for entry in FLOWS.values()):
        yield f"{flow.name}{signature(flow.fn)}"


def test_python_names():
    assert listed("Python") == list(python_names())


def test_commands():
    assert sorted(listed("Commands")) == sorted(commands())


def test_config_keys():
    assert listed("Config keys") == keys(Config)


def test_flows():
    assert listed("Flows") == list(flows())


def test_fields_of_results():
    """Only those that are listed are public."""
    kinds = {
        "run": results.RunResult,
        "fit": TrainingSummary,
        "idle": results.IdleResult,
        "monitor": MonitorResult,
        "score": results.ScoreResult,
        "refresh-cache": results.RefreshResult,
        "clean": results.CleanResult,
        "status.versions": Version,
        "status.live": LiveStatus,
        "ingest": IngestResult,
        "plan": Plan,
    }
    lines = (line.split(":") for name, kind in kinds.items() for line in keys(kind, name))
    found = {path: {*words.split(), *re.sub(r"\(.*?\)", "", words).split()} for path, words in lines}
    for path, words in (line.split(":") for line in listed("Results")):
        assert set(words.split()) - found[path] == set(), path


def test_environment_variables():
    source = "".join(
        path.read_text()
        for top in ("ctrflow", "flows", "tasks", "kernels", "models")
        for path in (ROOT / top).rglob("*.py")
    )
    assert set(" ".join(listed("Environment")).split()) == set(re.findall(r'"(CTRFLOW_[A-Z_]+)"', source))


def test_each_stored_format_has_an_example_of_each_version():
    rows = re.findall(r"^\| `([a-z-]+)` \| ([\d, ]+) \|", section("Stored formats"), re.MULTILINE)
    promised = {f"{name}-{version}" for name, versions in rows for version in versions.split(", ")}
    assert promised == {re.match(r"\D+\d+", path.stem)[0] for path in STORED.glob("*.json")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = {"CTRFLOW_HOME": str(tmp_path_factory.mktemp("home"))}
    with serving(STORED / "bundle-4-live", env=os.environ | home) as started:
        yield started


def test_http_routes(server):
    version = call(f"{server.url}/health")[1]["version"]
    tensors = [{"name": name, "datatype": "BYTES", "shape": [1], "data": ["1700000000"]} for name in ROWS[0]]
    bodies = {"invocations": {"dataframe_records": ROWS}, "infer": {"inputs": tensors}, "index": {}}
    bodies["events"] = {"dataframe_records": EVENTS}
    for method, *paths in map(str.split, listed("HTTP routes")):
        for path in paths:
            url = server.url + path.replace("NAME", "ads").replace("VERSION", version)
            assert call(url, bodies[path.split("/")[-1]] if method == "POST" else None)[0] == 200, path


def test_grpc_methods(server):
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:

        def exists(method):
            answers = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")(
                iter([b""]), timeout=60
            )
            try:
                list(answers)
            except grpc.RpcError as error:
                return error.code() != grpc.StatusCode.UNIMPLEMENTED
            return True

        assert not exists("ModelStatistics")
        assert [method for method in " ".join(listed("gRPC methods")).split() if not exists(method)] == []


def test_metrics(server):
    names = re.findall(r"^# TYPE ctrflow_(\w+)", call(f"{server.url}/metrics")[1].decode(), re.MULTILINE)
    assert set(" ".join(listed("Metrics")).split()) == set(names)
