"""The program of one training worker. It reads its `Rank` from stdin, and writes `Message`s to stdout."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from ctrflow.environment import skip_full_collections
from ctrflow.errors import CtrflowError, InputError, TransientError
from ctrflow.progress import Work, listening
from ctrflow.training.custom.importing import import_custom
from ctrflow.training.distributed.interfaces import use_loopback, use_shared_network
from ctrflow.training.distributed.job import Failure, Message, Rank
from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loop.trainer import DivergedError
from ctrflow.training.stage import explaining_memory, run_job

# How long a collective call waits, as for a worker that writes a large table. A death is noticed at once.
TIMEOUT = timedelta(hours=1)
PROGRESS_SECONDS = 0.5  # how often the leader reports its rows


def join(rank: Rank) -> tuple[ProcessGroup, torch.device]:
    """Connect to the job's other workers, and return their process group and this worker's device.

    NCCL refuses two processes on one GPU, so workers that share a GPU use Gloo.
    """
    plan, device = rank.job.plan, torch.device("cpu")
    group = ProcessGroup(
        rank.global_rank, len(plan.processes), "nccl" if len(plan.processes) <= plan.hardware.gpus else "gloo"
    )
    if plan.hardware.gpus:
        if not torch.cuda.is_available():
            raise InputError(f"Training process {rank.global_rank} sees no GPU. All machines must be alike.")
        torch.cuda.set_device(device := torch.device("cuda", rank.local_rank % torch.cuda.device_count()))
    if rank.store_file:
        store: dist.Store = dist.FileStore(str(rank.store_file), group.count)
    else:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.PrefixStore(f"{rank.job_key}/group", dist.TCPStore(*address))
    if rank.store_file or os.environ["GROUP_WORLD_SIZE"] == "1":
        use_loopback()
    else:
        use_shared_network(store, os.environ["MASTER_ADDR"], rank.global_rank, group.count)
    backend = "cpu:gloo,cuda:nccl" if group.backend == "nccl" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank.global_rank, world_size=group.count, timeout=TIMEOUT
    )
    torch.set_num_threads(rank.threads)
    return group, device


def _train(rank: Rank, send: Callable[[Message], None]) -> None:
    job = rank.job
    if not job.folder.is_dir():
        raise InputError(
            f"Training process {rank.global_rank} cannot see {job.folder}. CTRFLOW_HOME must be on a file "
            "system that all machines share, under the same path."
        )
    if (
        job.custom_folder
        and job.model.resolved
        and import_custom(job.model.type, job.custom_folder) != job.model.resolved.code
    ):
        raise CtrflowError(f"The code of {job.model.type} has changed since the run began. Run it again.")
    group, device = join(rank)
    logger = logging.getLogger("ctrflow")
    logger.setLevel(logging.INFO if group.leads else logging.ERROR)
    logger.handlers, logger.propagate = [_Forwarder(send)], False
    with explaining_memory(), listening(partial(_forward_rows, send)) if group.leads else nullcontext():
        run_job(job, device, (lambda history: send(Message(history=history))) if group.leads else None, group)
    group.all(True)  # no worker exits while another still needs it


def _forward_rows(send: Callable[[Message], None], work: Work) -> None:
    """Send the training's count of rows to the parent, now and then from a thread until the training ends."""

    def report() -> None:
        send(Message(rows=(work.done, work.total or 0)))

    def keep_reporting() -> None:
        while not work.ended.wait(PROGRESS_SECONDS):
            report()
        report()

    report()
    threading.Thread(target=keep_reporting, daemon=True).start()


class _Forwarder(logging.Handler):
    """Sends each log record to the parent as a `Message`."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Message(log=(record.levelno, record.getMessage())))


def _explain(error: Exception, rank: int) -> Failure:
    """Describe an error for the parent, which raises an error of the same kind."""
    if isinstance(error, CtrflowError):
        kinds = {InputError: "input", DivergedError: "diverged", TransientError: "disconnected"}
        kind = next((name for known, name in kinds.items() if isinstance(error, known)), "other")
        return Failure.model_validate({"kind": kind, "text": str(error)})
    # Gloo raises a plain RuntimeError, so only the source file in its message tells of a lost connection.
    if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
        cause = str(error).partition("\n")[0]
        return Failure(
            kind="disconnected", text=f"Training process {rank} lost touch with another ({cause})."
        )
    lines = "".join(traceback.format_exception(error, limit=-4))
    return Failure(kind="other", text=f"Training process {rank} failed. {lines}")


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent closes the pipe, or dies
    os._exit(1)


def main() -> None:
    """Train, report any failure, and exit with status 0 or 1."""
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # what libraries and users' modules print must not mix with the messages
    skip_full_collections()
    sending = threading.Lock()

    def send(message: Message) -> None:
        with sending:
            print(message.model_dump_json(), file=channel, flush=True)

    rank, status = Rank.model_validate_json(sys.stdin.buffer.readline()), 0
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _train(rank, send)
    except Exception as error:
        send(Message(failure=_explain(error, rank.global_rank)))
        status = 1
    sys.stdout.flush()
    os._exit(status)  # a clean shutdown could wait for a worker that is gone, or for a captured graph


if __name__ == "__main__":
    main()
