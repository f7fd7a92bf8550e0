import json
import os
import subprocess
from pathlib import Path

from tests.processes import program

INFRA = Path(__file__).parents[2] / "infra"
SECRETS = {
    "AWS_ACCESS_KEY_ID": "key-of-the-test",
    "AWS_SECRET_ACCESS_KEY": "s3-secret-of-the-test",
    "CTRFLOW_TOKEN": "token-of-the-test-0123",
    "MLFLOW_PASSWORD": "mlflow-secret-of-the-test",
    "MLFLOW_SECRET_KEY": "mlflow-key-of-the-test",
    "POSTGRES_PASSWORD": "postgres p@ss/of the test",
    "PREFECT_PASSWORD": "prefect-secret-of-the-test",
}


def compose(secrets=SECRETS):
    """The services, as Docker Compose itself reads them."""
    command = [
        program("docker-compose"),
        "-f",
        INFRA / "compose.yaml",
        "--env-file",
        os.devnull,
        "config",
        "--format",
        "json",
    ]
    return json.loads(
        subprocess.run(command, env=secrets, capture_output=True, text=True, check=True).stdout
    )["services"]
