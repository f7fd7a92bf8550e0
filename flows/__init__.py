"""Prefect flows, and running them with or without a Prefect server. Private."""

import os

from ctrflow.environment import skip_full_collections

# A worker started this process for one of our flows, whose imports are still to come.
if os.environ.get("PREFECT__FLOW_ENTRYPOINT", "").startswith(f"{__name__}."):
    skip_full_collections()
