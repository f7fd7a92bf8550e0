"""The manifests' three pods at work, as pods.py runs them. Prefect, MLflow and S3 are those of Compose."""

import io
import json
import shutil
from contextlib import ExitStack

import pyarrow.parquet as pq
import pytest
from tritonclient.grpc import InferenceServerClient

from ctrflow.cache_folders import cache_folder
from tests import news
from tests.infra.files import SECRETS
from tests.infra.manifests import build
from tests.infra.pods import Cluster, Pod
from tests.infra.team import TOKEN
from tests.processes import call, wait_for

LOGINS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "PREFECT_API_AUTH_STRING")
DATA = news.SETTINGS["data"] | {"path": "s3://logs/ads/"}
CONFIG = news.SETTINGS | {"name": "ads", "data": DATA, "cache": {"enabled": False}}
COMPILED_IN_THE_POD = "ctrflow.features.encoder.compiled._stack-*"  # the server and the worker both run it


@pytest.fixture
def cluster(team, serving_install, tmp_path):
    addresses = ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "AWS_ENDPOINT_URL")
    given = team.environment("worker")
    settings = {name: given[name] for name in addresses} | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    secret = {name: given[name] for name in (*LOGINS, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    secret |= {"CTRFLOW_TOKEN": SECRETS["CTRFLOW_TOKEN"], "STORE_PASSWORD": "store-secret-of-the-test"}
    objects, pipelines = build("shared-traffic"), {"ads.yaml": json.dumps(CONFIG)}
    with ExitStack() as stack:
        yield Cluster(objects, tmp_path, stack, serving_install, settings, secret, pipelines)


def start(pod):
    """Starts a pod, and gives it most of the code that other tests have compiled. That saves a minute."""
    pod.start()
    if scratch := pod.volumes.get("scratch"):
        withheld = shutil.ignore_patterns(COMPILED_IN_THE_POD)
        shutil.copytree(cache_folder(), scratch / "home/.cache/ctrflow", ignore=withheld, dirs_exist_ok=True)


@pytest.mark.slow
def test_the_pods_deploy_train_serve_and_restart_on_read_only_roots(team, cluster):
    store, server, worker = pods = [Pod(cluster, name) for name in ("store", "server", "worker")]
    team.start_backends("prefect", "mlflow")
    for pod in pods:
        start(pod)
        assert "Read-only file system" in pod.run("touch", "/file").stderr
        wait_for(lambda pod=pod: pod.passes("liveness"), pause=0.5)
    assert store.passes("readiness") and server.passes("startup") and worker.passes("startup")
    assert not server.passes("readiness")  # there is no champion yet
    probe = store.spec["containers"][0]["readinessProbe"]["exec"]["command"]
    assert store.run("env", "-u", "REDISCLI_AUTH", *map(cluster.local, probe)).returncode == 1

    pq.write_table(news.DAYS[0], file := io.BytesIO())
    team.s3().pipe("logs/ads/day-0.parquet", file.getvalue())
    assert "promoted" in team.run("train").splitlines()[0]
    wait_for(lambda: server.passes("readiness"), pause=0.5)
    with InferenceServerClient(
        f"127.0.0.1:{server.port('grpc')}", channel_args=[("grpc.enable_http_proxy", 0)]
    ) as client:
        assert client.is_server_ready()
    url, log = f"http://127.0.0.1:{server.port('http')}", news.DAYS[1][:200]
    wait_for(lambda: b"\nctrflow_workers 2.0" in call(f"{url}/metrics", None, TOKEN)[1])  # its CPU limit

    def score():
        return call(f"{url}/invocations", {"dataframe_records": news.as_requests(log)}, TOKEN)[1][
            "predictions"
        ]

    page = call(f"{url}/", None, TOKEN)[1].decode()
    assert all(f'href="https://{name}.example.com/' in page for name in ("prefect", "mlflow"))
    before = score()
    assert call(f"{url}/events", {"dataframe_records": log.to_pylist()}, TOKEN)[0] == 200
    assert (after := score()) != before
    assert "the champion is version 1" in server.run("ctrflow", "status", "ads").stdout
    for pod in (server, worker):  # without private folders, each process would compile everything anew
        assert list(pod.volumes["scratch"].glob(f"home/.cache/ctrflow/{COMPILED_IN_THE_POD}.nbc"))

    # New pods find the events and the last good version on their volumes, even if MLflow is gone.
    assert [pod.stop() for pod in (server, store)] == [0, 0]
    assert worker.run("ls", "/traffic/ads").stdout.split() == ["ctrflow-server-0.sqlite"]
    team.stop("mlflow")
    for pod in (store, server):
        start(pod)
        wait_for(lambda pod=pod: pod.passes("readiness"), pause=0.5)
    assert score() == pytest.approx(after, abs=1e-6)
    assert worker.stop() == 0
    assert "Warning" not in worker.log  # a container that lacks a login would warn
    for pod in pods:
        assert "Traceback" not in pod.log and "Read-only" not in pod.log
        assert not any(cluster.secret[name] in pod.log for name in ("CTRFLOW_TOKEN", "STORE_PASSWORD"))
