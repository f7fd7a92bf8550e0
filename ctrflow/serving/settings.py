"""How a server is set up. Each field but the token is a flag of `ctrflow serve`."""

import importlib.util
import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from ctrflow.config.schema import CacheMode
from ctrflow.records import Record
from ctrflow.threads import cores

TOKEN, MIN_TOKEN_LENGTH = "CTRFLOW_TOKEN", 16
MAX_DEFAULT_WORKERS = 8

Percent = Annotated[float, Field(ge=0, le=100)]


class ServerSettings(Record):
    """The options of one server. `ctrflow serve --help` explains each flag."""

    model: str  # a registered name, or a bundle's folder
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    no_auth: bool = False
    wait: bool = False  # for a first champion, rather than fail
    token: str | None = Field(default_factory=lambda: os.environ.get(TOKEN, "").strip() or None, repr=False)
    device: Literal["cpu", "cuda"] = "cpu"
    gpu_percent: Percent | None = None
    cache: CacheMode = "auto"
    workers: int | None = Field(default=None, ge=1, le=256)
    max_wait: PositiveFloat = 1000  # milliseconds of queue at which a worker answers 503
    request_log: Path | None = None
    log_percent: Percent = 100
    traffic: Path | None = None  # the folder of the traffic history, if that is not in the home
    shadow: Percent = 0  # of the champion's requests, which the challenger scores too
    canary: Percent = 0  # of the routing keys, whose requests the challenger answers
    canary_key: str | None = None  # the column that holds the routing key
    max_slowdown: float = Field(default=3, gt=1)  # the challenger's latency over the champion's

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.token and not (len(self.token) >= MIN_TOKEN_LENGTH and self.token.isascii()):
            raise ValueError(
                f"{TOKEN} needs {MIN_TOKEN_LENGTH} or more ASCII characters. Make one: openssl rand -hex 24"
            )
        if self.token and self.no_auth:
            raise ValueError(f"--no-auth was given, but {TOKEN} is set. Drop one of the two")
        if self.device == "cuda" and importlib.util.find_spec("torch") is None:
            raise ValueError("--device cuda needs torch. Use the full image, or a full install")
        if self.gpu_percent is not None and self.device != "cuda":
            raise ValueError("--gpu-percent needs --device cuda")
        if self.canary_key and not self.canary:
            raise ValueError("--canary-key needs --canary")
        if self.log_percent != 100 and not self.request_log:
            raise ValueError("--log-percent needs --request-log")
        return self

    @property
    def worker_count(self) -> int:
        """The number of workers. The default on a GPU is one, since each holds its own copy of the tables."""
        return self.workers or (1 if self.device == "cuda" else min(cores(), MAX_DEFAULT_WORKERS))

    @property
    def threads(self) -> int:
        """The number of threads with which each worker scores."""
        return max(cores() // self.worker_count, 1)

    @property
    def tries_challenger(self) -> bool:
        """Whether the server loads the version at the `challenger` alias too."""
        return bool(self.shadow or self.canary)
