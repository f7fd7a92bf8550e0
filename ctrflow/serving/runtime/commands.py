"""The messages between the supervisor and a worker, which travel as lines of JSON on a socket pair."""

from pathlib import Path
from typing import Literal

from ctrflow.records import Record
from ctrflow.serving.settings import ServerSettings

DRAIN_SECONDS = 20  # that a stopping worker has for its last requests


class ModelVersion(Record):
    """One version of a model, in a bundle folder whose checksums have been verified."""

    name: str
    version: str
    folder: Path


class ModelSet(Record):
    """The versions that all workers should have loaded."""

    champion: ModelVersion
    challenger: ModelVersion | None = None


class WorkerConfig(Record):
    """The first message that a worker gets."""

    settings: ServerSettings
    name: str  # the model's
    slot: int  # the worker's number. A replacement takes over the slot, and with it the counters
    counters: Path  # the folder of all processes' counter files
    listener: int  # the file descriptor of the HTTP socket, which the worker inherits
    is_loopback: bool  # whether that socket is bound to loopback
    grpc_address: str


class Command(Record):
    """An instruction to a worker, which answers with one `Reply`.

    `prepare` loads `model_set` beside the models that are serving. `commit` swaps the prepared models in,
    and `discard` drops them. A worker listens after its first `commit`, or after `listen` if the server has
    no model yet. `check` is the health check.
    """

    kind: Literal["prepare", "commit", "discard", "listen", "check"]
    model_set: ModelSet | None = None
    fair_connections: int = 0  # with `check`: an even share of all workers' HTTP connections


class Reply(Record):
    """A worker's answer to a `Command`."""

    error: str | None = None  # why the command failed
    is_input_error: bool = False  # whether that error was an `InputError`
    connections: int = 0  # with `check`: the worker's HTTP connections
    withdrawal_reason: str | None = None  # with `check`: why the challenger must be withdrawn, if it must
