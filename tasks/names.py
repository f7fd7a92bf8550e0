"""The names under which Prefect knows ctrflow's flows and reports. This module does not import Prefect."""

import re

PREFIX = "ctrflow-"  # starts the name of every flow
CHAMPION_CARD = "champion"  # the kind of the one artifact that says which version is the champion now


def artifact_key(kind: str, name: str) -> str:
    """Returns the key of the artifact of this kind, such as `retrain`, about the model `name`."""
    return re.sub("[^a-z0-9]", "-", f"{kind}-{name}".lower())  # Prefect allows no other characters
