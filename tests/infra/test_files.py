"""The container and Prometheus files, each read by its own tool."""

import re
import subprocess
from pathlib import Path

import pytest

from ctrflow.serving.runtime.worker_pool import EXIT_SECONDS
from tests.infra.files import INFRA, SECRETS, compose
from tests.infra.images import DOCKERFILES
from tests.processes import call, program, serving


def test_compose_needs_every_secret_and_publishes_only_on_loopback():
    services = compose()
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }
    assert services["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    worker, server = (
        {volume["source"] for volume in services[name]["volumes"]} for name in ("worker", "server")
    )
    assert worker & server == {"traffic"}
    for service in services.values():
        assert not any(secret in str(service["command"]) for secret in SECRETS.values())
        assert all(Path(v["source"]).exists() for v in service.get("volumes", []) if v["type"] == "bind")
    for name in SECRETS:
        with pytest.raises(subprocess.CalledProcessError) as refusal:
            compose(SECRETS | {name: ""})
        assert name in refusal.value.stderr


def test_one_service_builds_each_image_and_no_other_pulls_it():
    ours = [service for service in compose().values() if service["image"].startswith("ctrflow")]
    assert {service["pull_policy"] for service in ours} == {"never"}
    built = sorted(
        (service["image"], service["build"]["dockerfile"]) for service in ours if "build" in service
    )
    assert built == [(image, f"infra/{file.name}") for image, file in DOCKERFILES.items()]
    assert {service["image"] for service in ours} == set(DOCKERFILES)


def test_compose_lets_the_server_finish_its_requests():
    assert int(compose()["server"]["stop_grace_period"].removesuffix("s")) > EXIT_SECONDS


@pytest.mark.parametrize("image", DOCKERFILES)
def test_the_dockerfile(image):
    done = subprocess.run(
        [program("dockerfile-utils"), "lint", DOCKERFILES[image]], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "")


def test_each_alert_fires_when_it_should():
    promtool = program("promtool")
    subprocess.run([promtool, "check", "config", "--syntax-only", INFRA / "prometheus.yml"], check=True)
    subprocess.run([promtool, "test", "rules", Path(__file__).with_name("alerts.yml")], check=True)


def test_the_alerts_read_metrics_that_the_server_has(news):
    with serving(news.bundle) as server:
        served = set(re.findall(r"(?m)^ctrflow_\w+", call(f"{server.url}/metrics")[1].decode()))
    assert {"ctrflow_stale"} < set(re.findall(r"ctrflow_\w+", (INFRA / "alerts.yml").read_text())) <= served
