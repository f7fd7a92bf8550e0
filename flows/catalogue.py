"""The table of flows, and the names that they have in Prefect. It imports neither flows nor Prefect."""

from typing import NamedTuple

POOL = "ctrflow"  # the default work pool
# The event with which a run says that no more heartbeats will come. The run's final state cannot say that:
# the server stamps the state by its own clock, and so may order it before the last heartbeat.
WORK_ENDED = "ctrflow.work-ended"
# Each work queue and how many runs it allows at once, most urgent first. A rollback thus waits for nothing.
QUEUES = {"aliases": None, "upkeep": 2, "training": 1}


class FlowEntry(NamedTuple):
    """Where a flow is defined, and where its runs wait."""

    path: str  # the import path, which deployments store as their entry point
    queue: str  # a key of QUEUES


FLOWS = {
    "train": FlowEntry("ctrflow.flows.pipeline.train", "training"),
    "retrain": FlowEntry("ctrflow.flows.pipeline.retrain", "training"),
    "tune": FlowEntry("ctrflow.flows.pipeline.tune", "training"),
    "refresh-cache": FlowEntry("ctrflow.flows.upkeep.refresh_cache", "training"),
    "monitor": FlowEntry("ctrflow.flows.upkeep.monitor", "upkeep"),
    "score": FlowEntry("ctrflow.flows.upkeep.score", "upkeep"),
    "clean": FlowEntry("ctrflow.flows.upkeep.clean", "upkeep"),
    "promote": FlowEntry("ctrflow.flows.upkeep.promote", "aliases"),
    "rollback": FlowEntry("ctrflow.flows.upkeep.rollback", "aliases"),
}


def tag(name: str) -> str:
    """The Prefect tag on the deployments and flow runs of the model `name`. Its automations match on it."""
    return f"ctrflow:{name}"
