"""Every flow, by import path, since some are slow to import."""

from typing import NamedTuple

POOL, PREFIX = "ctrflow", "ctrflow-"  # the prefix is of every flow's name
# The event with which a run says that no more heartbeats will come. Its final state does not do for that,
# since the server stamps it by another clock, and so may order it before the last heartbeat.
WORK_ENDED = "ctrflow.work-ended"
# Each work queue and the runs that it allows at once, most urgent first. So a rollback waits for nothing.
QUEUES = {"aliases": None, "upkeep": 2, "training": 1}


class Entry(NamedTuple):
    path: str
    queue: str


FLOWS = {
    "train": Entry("ctrflow.flows.pipeline.train", "training"),
    "retrain": Entry("ctrflow.flows.pipeline.retrain", "training"),
    "tune": Entry("ctrflow.flows.pipeline.tune", "training"),
    "refresh-cache": Entry("ctrflow.flows.upkeep.refresh_cache", "training"),
    "monitor": Entry("ctrflow.flows.upkeep.monitor", "upkeep"),
    "score": Entry("ctrflow.flows.upkeep.score", "upkeep"),
    "clean": Entry("ctrflow.flows.upkeep.clean", "upkeep"),
    "promote": Entry("ctrflow.flows.upkeep.promote", "aliases"),
    "rollback": Entry("ctrflow.flows.upkeep.rollback", "aliases"),
}


def tag(name: str) -> str:
    """Of a model's deployments and flow runs, by which its automations know them."""
    return f"ctrflow:{name}"
