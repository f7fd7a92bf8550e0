"""Real workers that run many jobs in one process group, since starting them takes longer than the jobs."""

import json
import multiprocessing
import os

from ctrflow.training.distributed.job import Job, Rank
from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.distributed.worker import join
from ctrflow.training.loop import trainer
from ctrflow.training.planner.choosing import make_plan
from ctrflow.training.planner.demand import measure_demand
from ctrflow.training.planner.hardware import pick_device
from ctrflow.training.spec import TrainingSpec
from ctrflow.training.stage import run_job
from tests import forks


def job_in(folder, shards, model, config, start=None, checkpoints=None, **plan_changes):
    folder.mkdir(parents=True)
    plan = make_plan(measure_demand(TrainingSpec.of(shards, shards, model, config, start), config), config)
    return Job(
        shards=shards,
        sampled=shards,
        model=model,
        config=config,
        start=start,
        plan=plan.model_copy(update=plan_changes),
        folder=folder,
        checkpoints=checkpoints or folder / "checkpoint",
        custom_folder=None,
    )


def run_alone(job):
    run_job(job, pick_device(job.config), None)
    return job.folder


def run_together(jobs, folder):
    """Each worker leaves `sent-<rank>.json` in each job's folder, with its steps and the bytes it sent."""
    start = _spawn if jobs[0].plan.hardware.gpus else forks.fork  # CUDA does not survive a fork
    started = [start(_worker, jobs, rank, folder) for rank in range(len(jobs[0].plan.processes))]
    try:
        for process in started:
            process.join(600)
        assert [process.exitcode for process in started] == [0] * len(started)
    finally:
        for process in started:
            process.kill()


def _spawn(function, *arguments):
    (process := multiprocessing.get_context("spawn").Process(target=function, args=arguments)).start()
    return process


def _count_sent(sent):
    exchange, start_sum, train_on = (
        ProcessGroup.start_exchange,
        ProcessGroup.start_sum,
        trainer.Trainer.train_on,
    )
    now = {}

    def counted_exchange(self, values, sizes, *others):
        kind = "vectors" if values.is_floating_point() else "ids"
        now[kind] = now.get(kind, 0) + (sum(sizes) - sizes[self.rank]) * values.element_size()
        return exchange(self, values, sizes, *others)

    def counted_sum(self, values):
        now["summed"] = now.get("summed", 0) + values.nbytes
        return start_sum(self, values)

    def counted_steps(self, batches):
        now.clear()
        before = self.progress.step
        train_on(self, batches)
        now["steps"] = self.progress.step - before
        sent.update({kind: sent.get(kind, 0) + size for kind, size in now.items()})

    ProcessGroup.start_exchange, ProcessGroup.start_sum = counted_exchange, counted_sum
    trainer.Trainer.train_on = counted_steps


def _worker(jobs, rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    group, device = join(
        Rank(job=jobs[0], global_rank=rank, local_rank=rank, threads=1, store_file=folder / "store")
    )
    _count_sent(sent := {})
    for job in jobs:
        sent.clear()
        run_job(job, device, None, group)
        (job.folder / f"sent-{rank}.json").write_text(json.dumps(sent))
        group.all(True)
    os._exit(0)
