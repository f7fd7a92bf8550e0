"""What the supervisor and a worker say to each other, as lines of JSON on a socket pair."""

from pathlib import Path
from typing import Literal

from ctrflow.records import Record
from ctrflow.serving.settings import ServerSettings

DRAIN_SECONDS = 20  # that a worker has for its last requests


class ModelVersion(Record):
    """A bundle whose checksums have been verified."""

    name: str
    version: str
    folder: Path


class ModelSet(Record):
    champion: ModelVersion
    challenger: ModelVersion | None = None


class WorkerConfig(Record):
    settings: ServerSettings
    slot: int  # a replacement takes over the slot, and its counters
    counters: Path
    listener: int
    is_loopback: bool
    grpc_address: str


class Command(Record):
    """`prepare` loads a lineup beside the one that serves. `commit` swaps it in, and `discard` drops it."""

    kind: Literal["prepare", "commit", "discard", "check"]
    model_set: ModelSet | None = None
    fair_connections: int = 0  # with a check: an even share of all workers' HTTP connections


class Reply(Record):
    error: str | None = None
    is_input_error: bool = False
    connections: int = 0
    withdrawal: str | None = None  # why the challenger must go
