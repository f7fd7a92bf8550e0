"""Starting the processes: by ctrflow on one machine, and by torchrun as if on two."""

import os
import re
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import psutil
import pytest
import torch

from ctrflow import CtrflowError
from ctrflow.config.model import ModelConfig, Resolved
from ctrflow.training.custom.importing import import_custom
from ctrflow.training.distributed import torchrun
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import train_model
from tests.processes import free_port, program, running, wait_for
from tests.training.placed import assert_same_weights, twenty_steps, write_placed_shards

OWN = """
import random, torch

class Net(torch.nn.Module):
    def __init__(self, dense, sparse, dim, fails=False):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(dense), torch.nn.Linear(dense + sparse * dim, 1)
        self.fails = fails and torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        self.head.bias.data.fill_(random.SystemRandom().random())
        self.register_buffer("constant", torch.arange(3.0).expand(2, -1), persistent=False)

    def forward(self, dense, vectors):
        if self.fails and self.training:
            print("not a message")
            raise ValueError("a bad layer")
        if torch.distributed.is_initialized() and hasattr(self.head.bias, "grad_buffer"):
            most = self.head.bias.detach().cpu().clone()
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            assert most == self.head.bias.cpu(), "the processes have different weights"
        return self.head(torch.cat([self.norm(dense), vectors.flatten(1)], 1))
"""


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_placed_shards(tmp_path_factory.mktemp("shards"))


def workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "ctrflow.training.distributed.worker" in child.cmdline()]


def own_model(folder, **options):
    (folder / "own_net.py").write_text(OWN)
    return ModelConfig(
        type="own_net:Net", options=options, resolved=Resolved(code=import_custom("own_net:Net", folder))
    )


def test_an_own_module_trains_on_loopback_and_a_watch_can_end_it(shards, tmp_path, home):
    seen = []

    def watch(history):
        listening = {c.laddr.ip for one in workers() for c in one.net_connections() if c.status == "LISTEN"}
        seen.append((len(workers()), listening, history[-1].step))
        if len(history) == 2:
            raise KeyError("pruned")

    config = twenty_steps(
        processes=2, device="cpu", max_steps=10**6, epochs=10**6, patience=10**6, validate_every=4
    )[1]
    with pytest.raises(KeyError, match="pruned"):
        train_model(shards, own_model(tmp_path), config, watch=watch)
    assert seen == [(2, {"127.0.0.1"}, 4), (2, {"127.0.0.1"}, 8)]
    assert not workers() and not list(home.rglob("*.npy"))


def test_the_cause_is_reported_and_not_the_lost_connection(shards, tmp_path):
    with pytest.raises(
        CtrflowError, match=r"(?s)process 1 failed.*own_net.py.*ValueError: a bad layer"
    ) as raised:
        train_model(shards, own_model(tmp_path, fails=True), twenty_steps(processes=2, device="cpu")[1])
    assert type(raised.value) is CtrflowError and not workers()


def test_a_rank_that_torchrun_has_lost_fails_the_job_for_good(monkeypatch):
    monkeypatch.setattr(torchrun, "SILENT_SECONDS", 0)
    store = torch.distributed.HashStore()
    leader, first, second = (torchrun.World(store, rank, 3) for rank in range(3))
    for _ in range(2):
        first.heartbeat(), second.heartbeat()
        assert leader.failures("job") == []
    first.heartbeat()
    (failure,) = leader.failures("job")
    assert failure.kind == "other" and failure.text.startswith("Rank 2 has been silent")


@pytest.mark.slow
def test_torchrun_on_two_machines_outlasts_a_kill_on_the_second(shards, tmp_path, monkeypatch):
    options = {"max_steps": 60, "validate_every": 2, "patience": 99, "checkpoint_every": {"seconds": 1e-9}}
    options |= {"decay": "none", "epochs": 9, "monitor": "logloss", "learning_rate": 1e-3, "device": "cpu"}
    (tmp_path / "script.py").write_text(
        textwrap.dedent(f"""
        import logging, pathlib
        from ctrflow.errors import TransientError
        from ctrflow.training.stage import train_model
        from ctrflow.training.distributed.torchrun import lead_or_follow
        from tests.training.placed import twenty_steps

        def command():
            shards, configs = pathlib.Path({str(shards)!r}), twenty_steps(**{options!r})
            for attempt in range(2):
                try:
                    return print("done:", train_model(shards, *configs))
                except TransientError as error:
                    print(error)

        logging.basicConfig(level="INFO")
        lead_or_follow(command)
        """)
    )
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={free_port()}"]
    with (
        running(
            [*launch, "--node-rank=0", tmp_path / "script.py"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as first,
        running([*launch, "--node-rank=1", tmp_path / "script.py"]) as second,
    ):
        wait_for(lambda: list(tmp_path.glob("home/stages/.train-*.checkpoint/index.json")))
        psutil.Process(second.pid).children(recursive=True)[-1].kill()
        output = first.communicate(timeout=300)[0]
        assert (first.returncode, second.wait(60)) == (0, 0), output
    assert "Training process 1 was ended by SIGKILL" in output and "resumed at step" in output
    weights = tmp_path / re.findall(r"done: (\S+)", output)[0]
    assert TrainingReport.read(weights).path.processes == 2
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "other"))
    assert_same_weights(weights, train_model(shards, *twenty_steps(**options)))


@pytest.fixture
def two_machines():
    """The command prefixes for two network namespaces, which a cable joins as 192.0.2.1 and 192.0.2.2.

    Each has another interface, listed earlier, that leads nowhere.
    """
    ip, names = program("ip"), [f"ctrflow-test-{os.getpid()}-{number}" for number in (1, 2)]

    def configure(words):
        done = subprocess.run([ip, *words.split()], capture_output=True, text=True)
        if done.returncode:  # not `missing`, since CI can install a program but cannot grant this right
            pytest.skip(f"network namespaces cannot be set up here: {done.stderr.strip()}")

    with ExitStack() as stack:
        for number, name in enumerate(names, 1):
            configure(f"netns add {name}")
            stack.callback(subprocess.run, [ip, "netns", "delete", name], check=True)
            configure(f"-n {name} link add name decoy type veth peer name nowhere")
            configure(f"-n {name} address add 198.51.100.{number}/32 dev decoy")
        configure(f"-n {names[0]} link add name cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            configure(f"-n {name} address add 192.0.2.{number}/24 dev cable")
            for interface in ("lo", "decoy", "nowhere", "cable"):
                configure(f"-n {name} link set dev {interface} up")
        yield [[ip, "netns", "exec", name] for name in names]


@pytest.mark.slow
def test_machines_meet_although_the_first_knows_its_own_name_as_loopback(
    two_machines, shards, tmp_path, monkeypatch
):
    (tmp_path / "script.py").write_text(
        textwrap.dedent(f"""
        import pathlib
        from ctrflow.training.stage import train_model
        from ctrflow.training.distributed.torchrun import lead_or_follow
        from tests.training.placed import twenty_steps

        shards = pathlib.Path({str(shards)!r})
        lead_or_follow(lambda: print("done:", train_model(shards, *twenty_steps(device="cpu"))))
        """)
    )
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    with (
        running(
            [*two_machines[0], *launch, "--node-rank=0", "--master-addr=127.0.1.1", tmp_path / "script.py"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as first,
        running(
            [*two_machines[1], *launch, "--node-rank=1", "--master-addr=192.0.2.1", tmp_path / "script.py"]
        ) as second,
    ):
        output = first.communicate(timeout=300)[0]
        assert (first.returncode, second.wait(60)) == (0, 0), output
    weights = tmp_path / re.findall(r"done: (\S+)", output)[0]
    assert TrainingReport.read(weights).path.processes == 2
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "other"))
    assert_same_weights(weights, train_model(shards, *twenty_steps(device="cpu")))
