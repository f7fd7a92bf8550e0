"""The Prefect flows, and the code that runs and deploys them. This package is private.

`pipeline` and `upkeep` hold the flows. Deployments name both modules, so neither can move. `launch` runs a
flow in this process, and `deploying` puts the flows on a Prefect server.
"""

import os

from ctrflow.environment import skip_full_collections

# If a worker started this process for one of ctrflow's flows, speed up the imports that are about to follow.
# The variable is private to Prefect, which has no public way to name the flow before it is imported. Should
# the variable go, runs only start more slowly.
if os.environ.get("PREFECT__FLOW_ENTRYPOINT", "").startswith(f"{__name__}."):
    skip_full_collections()
