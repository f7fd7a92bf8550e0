"""The manifests, against Kubernetes' schemas and a real API server. test_pods.py runs their containers."""

import json
import re
import shutil
import subprocess

import kubernetes_validate
import pytest

from ctrflow.serving.runtime.worker_pool import EXIT_SECONDS, LOAD_SECONDS
from tests.infra.api_server import api_server
from tests.infra.files import INFRA
from tests.infra.images import ROOT
from tests.infra.manifests import COMPONENTS, build, of_kind, pod_spec
from tests.manual import code

OLDEST = "1.30"  # the first release in which preStop can sleep without a shell


def changed(objects, old, new):
    """The objects, with a mistake in their JSON text."""
    text = json.dumps(objects)
    assert old in text
    return json.loads(text.replace(old, new))


def validate(objects, version):
    for found in objects:
        assert kubernetes_validate.validate(found, version, strict=True) == version


@pytest.fixture(scope="module")
def objects():
    return build(*COMPONENTS)


@pytest.mark.parametrize("version", [OLDEST, kubernetes_validate.utils.latest_version().removesuffix(".0")])
@pytest.mark.parametrize("components", [[], COMPONENTS], ids=["plain", "components"])
def test_the_manifests_fit_the_schemas(components, version):
    validate(built := build(*components), version)
    assert set(of_kind(built, "StatefulSet")) == {"ctrflow-server", "ctrflow-store", "ctrflow-worker"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"readOnlyRootFilesystem"', '"readOnlyRootFileSystem"', "readOnlyRootFileSystem"),
        ('"replicas": 2', '"replicas": "two"', "two"),
    ],
)
def test_the_schemas_refuse_a_mistake(objects, old, new, message):
    with pytest.raises(kubernetes_validate.ValidationError, match=message):
        validate(changed(objects, old, new), OLDEST)


@pytest.mark.parametrize("workload", ["server", "store", "worker"])
def test_each_container_has_limits_and_a_read_only_root_and_gets_nothing_from_the_cluster(objects, workload):
    """Pod Security asks for none of this."""
    pod = pod_spec(objects, workload)
    assert (pod["automountServiceAccountToken"], pod["enableServiceLinks"]) == (False, False)
    for container in pod.get("initContainers", []) + pod["containers"]:
        assert container["securityContext"]["readOnlyRootFilesystem"] is True
        assert all({"cpu", "memory"} <= container["resources"][key].keys() for key in ("requests", "limits"))
    assert "livenessProbe" in pod["containers"][0]


def test_the_server_has_time_to_load_and_to_end(objects):
    (server,) = (pod := pod_spec(objects, "server"))["containers"]
    assert (
        server["startupProbe"]["periodSeconds"] * server["startupProbe"]["failureThreshold"] >= LOAD_SECONDS
    )
    assert (
        pod["terminationGracePeriodSeconds"]
        > server["lifecycle"]["preStop"]["sleep"]["seconds"] + EXIT_SECONDS
    )


def test_the_selectors_find_the_right_pods_and_ports(objects):
    """An API server takes a selector that matches nothing."""
    templates = {name: found["spec"]["template"] for name, found in of_kind(objects, "StatefulSet").items()}

    def selected(labels):
        (name,) = (
            name for name, pod in templates.items() if labels.items() <= pod["metadata"]["labels"].items()
        )
        return name

    def ports(name):
        return {
            port["name"]: port["containerPort"] for port in templates[name]["spec"]["containers"][0]["ports"]
        }

    for name, service in of_kind(objects, "Service").items():
        assert selected(service["spec"]["selector"]) == (workload := name.removesuffix("-pods"))
        assert {port["targetPort"]: port["port"] for port in service["spec"]["ports"]} == ports(workload)
    budget = of_kind(objects, "PodDisruptionBudget")["ctrflow-server"]["spec"]
    assert selected(budget["selector"]["matchLabels"]) == "ctrflow-server"
    for name, policy in (policies := of_kind(objects, "NetworkPolicy")).items():
        assert selected(policy["spec"]["podSelector"]["matchLabels"]) == name
    (rule,) = policies["ctrflow-store"]["spec"]["ingress"]
    clients = [selected(peer["podSelector"]["matchLabels"]) for peer in rule["from"]]
    assert clients == ["ctrflow-server", "ctrflow-worker"]
    assert [port["port"] for port in rule["ports"]] == list(ports("ctrflow-store"))


def test_the_gpu_goes_to_the_worker_beside_its_other_limits(objects):
    (worker,) = pod_spec(objects, "worker")["containers"]
    (plain,) = pod_spec(build(), "worker")["containers"]
    assert worker["resources"]["limits"] == plain["resources"]["limits"] | {"nvidia.com/gpu": 1}


def test_no_secret_is_in_the_manifests_and_the_manual_names_each_key(objects):
    keys = set(re.findall(r'"secretKeyRef": {"key": "(\w+)"', json.dumps(objects)))
    rows = re.findall(
        r"(?m)^\| (`.*?`) \|", (ROOT / "docs/kubernetes.md").read_text().split("## Secrets")[1].split("##")[0]
    )
    assert keys == set(re.findall(r"\w+", " ".join(rows)))
    assert not of_kind(objects, "Secret")


@pytest.mark.slow
def test_an_api_server_takes_the_manuals_commands_and_admits_the_pods_as_restricted(objects, tmp_path):
    shutil.copytree(INFRA, tmp_path / "infra")
    with api_server(tmp_path) as variables:

        def shell(commands, objects=()):
            listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
            options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True}
            return subprocess.run(["sh", "-ec", commands], input=listed, **options)

        def refusal(objects):
            return shell("kubectl apply --dry-run=server --validate=strict -f -", objects).stderr

        def as_pods(objects):
            """Pod Security refuses only pods, which a StatefulSet's controller would make like this."""
            for name, workload in of_kind(objects, "StatefulSet").items():
                spec, claims = workload["spec"]["template"]["spec"], workload["spec"]["volumeClaimTemplates"]
                claimed = [
                    {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": name}}
                    for claim in claims
                ]
                spec = spec | {"volumes": spec.get("volumes", []) + claimed}
                yield {"apiVersion": "v1", "kind": "Pod", "metadata": workload["metadata"], "spec": spec}

        (commands,) = (block for block in code("kubernetes", "sh") if "kubectl apply" in block)
        done = shell(commands)
        assert (done.returncode, done.stderr) == (0, "")
        secret = json.loads(shell("kubectl get secret ctrflow -n ctrflow -o json").stdout)
        assert set(secret["data"]) == {"CTRFLOW_TOKEN", "STORE_PASSWORD"}
        assert shell("kubectl create serviceaccount default -n ctrflow").returncode == 0  # a controller's job

        # The components can be switched on later, since they change nothing that is immutable.
        assert refusal(objects) == ""
        assert refusal(pods := list(as_pods(objects))) == ""
        for old, new, message in (
            ('"runAsNonRoot": true', '"runAsNonRoot": false', 'violates PodSecurity "restricted:latest"'),
            ('"drop": ["ALL"]', '"drop": []', "unrestricted capabilities"),
            ('"name": "state", "persistent', '"name": "other", "persistent', 'Not found: "state"'),
            ('"livenessProbe"', '"livelinessProbe"', "unknown field"),
        ):
            assert message in refusal(changed(pods, old, new))
