"""A pod of the manifests as local processes, under bubblewrap.

Each container runs its own command with its own variables, as its pod's user, without capabilities, and on a
read-only root that holds only its volumes, the system and its image's Python environment. The pods share this
machine's loopback, so each address and port is rewritten. Resource limits are not applied.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.infra.images import ROOT, variables
from tests.infra.manifests import of_kind
from tests.processes import call, free_port, is_listening, missing, program, restore_sigint

SYSTEM = ["/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr"]


class Cluster:
    """What the pods share. `settings`, `secret` and `pipelines` are what a team would fill in."""

    def __init__(self, objects, folder, stack, serving_install, settings, secret, pipelines):
        if subprocess.run([program("bwrap"), "--unshare-user", "--ro-bind", "/", "/", "true"]).returncode:
            missing("this system allows no user namespaces")
        self.objects, self.folder, self.stack, self.secret = objects, folder, stack, secret
        self.installs = {"ctrflow": Path(sys.prefix), "ctrflow-serving": serving_install}
        self.ports = {port: free_port() for port in (6379, 8000, 8001, 8080)}
        self.config_maps = {name: found["data"] for name, found in of_kind(objects, "ConfigMap").items()}
        for name, data in self.config_maps.items():
            data.update(settings if name.startswith("ctrflow-settings") else pipelines)

    def local(self, text):
        hosts = "|".join([*of_kind(self.objects, "Service"), r"0\.0\.0\.0"])
        text = re.sub(rf"\b({hosts})\b", "127.0.0.1", text)
        return re.sub(
            rf"\b({'|'.join(map(str, self.ports))})\b", lambda port: str(self.ports[int(port[0])]), text
        )


class Pod:
    """The first pod of a StatefulSet. Its claims outlast it, and its other volumes are new at each start."""

    def __init__(self, cluster, workload):
        self._cluster, self.name = cluster, f"ctrflow-{workload}-0"
        self._workload = of_kind(cluster.objects, "StatefulSet")[f"ctrflow-{workload}"]["spec"]
        self.spec, self._starts = self._workload["template"]["spec"], 0
        (self._container,) = self.spec["containers"]
        self._log = cluster.folder / f"{self.name}.log"

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        self._starts += 1
        self.volumes = {volume["name"]: self._volume(volume) for volume in self.spec.get("volumes", [])}
        for claim in self._workload["volumeClaimTemplates"]:
            name = claim["metadata"]["name"]
            self.volumes[name] = self._volume({"persistentVolumeClaim": {"claimName": f"{name}-{self.name}"}})
        for container in self.spec.get("initContainers", []):
            assert self._start(container).wait() == 0, self.log
        self._process = self._start(self._container)

    def stop(self):
        """Sends SIGTERM to the container's own process, and returns its status within the grace period."""
        (first,) = psutil.Process(self._process.pid).children()
        (first.children()[0] if self.spec.get("shareProcessNamespace") else first).send_signal(signal.SIGTERM)
        return self._process.wait(self.spec["terminationGracePeriodSeconds"])

    def run(self, *command):
        """As `kubectl exec`."""
        return subprocess.run(self._sandbox(self._container, command), capture_output=True, text=True, env={})

    def passes(self, kind):
        """Whether the startup, liveness or readiness probe passes now."""
        assert self._process.poll() is None, self.log
        probe = self._container[f"{kind}Probe"]
        if "exec" in probe:
            return self.run(*map(self._cluster.local, probe["exec"]["command"])).returncode == 0
        action = probe.get("httpGet") or probe["tcpSocket"]
        if not is_listening(port := self.port(action["port"])):
            return False
        return "path" not in action or 200 <= call(f"http://127.0.0.1:{port}{action['path']}")[0] < 400

    def port(self, name):
        (port,) = (port["containerPort"] for port in self._container["ports"] if port["name"] == name)
        return self._cluster.ports[port]

    def _volume(self, volume):
        """Makes a volume's folder, with the mode that the kubelet gives it under fsGroup."""
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self._cluster.folder / "volumes" / (claim or f"{self.name}-{volume['name']}-{self._starts}")
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o2775 if claim else 0o2777)
        if "configMap" in volume:  # its files are links into a folder whose name differs from pod to pod
            (data := folder / f"..{self._starts}").mkdir()
            (folder / "..data").symlink_to(data.name)
            for name, text in self._cluster.config_maps[volume["configMap"]["name"]].items():
                (data / name).write_text(text)
                (folder / name).symlink_to(f"..data/{name}")
        return folder

    def _start(self, container):
        given = self._variables(container)
        command = [_expand(self._cluster.local(word), given) for word in container["command"]]
        with self._log.open("a") as log:
            options = {"stdout": log, "stderr": log, "env": {}, "preexec_fn": restore_sigint}
            process = subprocess.Popen(self._sandbox(container, command), **options)
        self._cluster.stack.callback(process.wait)
        self._cluster.stack.callback(process.kill)  # with bubblewrap, all that it started ends
        return process

    def _variables(self, container):
        """The variables that the manifest gives a container. Each may name those before it."""
        given, secret = {}, self._cluster.secret
        for source in container.get("envFrom", []):
            given |= self._cluster.config_maps[source["configMapRef"]["name"]]
        for variable in container.get("env", []):
            match variable:
                case {"name": name, "value": text}:
                    given[name] = _expand(self._cluster.local(text), given)
                case {"name": name, "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}}:
                    given[name] = container["resources"]["limits"]["cpu"]
                case _:
                    key = variable["valueFrom"]["secretKeyRef"]
                    if key["key"] in secret or not key.get("optional"):
                        given[variable["name"]] = secret[key["key"]]
        return given

    def _sandbox(self, container, command):
        """The command line that runs `command` as this container."""
        image = container["image"].rpartition("/")[2].partition(":")[0]
        if image == "valkey":
            install = Path(program("valkey-server")).resolve().parents[1]
            environment, shown, folder = {}, [install], "/data"
        else:
            install, folder = self._cluster.installs[image], "/state"
            environment, shown = variables(image) | {"HOME": "/home/ctrflow"}, [install, sys.base_prefix]
            if image == "ctrflow":  # the tests' own install stands in for it, and that reads the checkout
                environment["PYTHONPATH"] = str(ROOT)
                shown.append(ROOT)
        environment |= {"PATH": f"{install}/bin:/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true"}
        user = self.spec["securityContext"]
        words = [program("bwrap"), "--die-with-parent", "--unshare-user", "--unshare-pid", "--unshare-uts"]
        words += ["--hostname", self.name, "--uid", user["runAsUser"], "--gid", user["runAsGroup"]]
        words += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev", "--dir", folder, "--chdir", folder]
        words += [] if self.spec.get("shareProcessNamespace") else ["--as-pid-1"]
        for mount in container["volumeMounts"]:
            volume = self.volumes[mount["name"]]
            with suppress(FileExistsError):  # the kubelet makes a missing subPath with its volume's mode
                (source := volume / mount.get("subPath", "")).mkdir()
                source.chmod(volume.stat().st_mode)
            words += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        for path in (*filter(os.path.exists, SYSTEM), *shown):
            words += ["--ro-bind", path, path]
        for name, value in (environment | self._variables(container)).items():
            words += ["--setenv", name, value]
        return list(map(str, [*words, "--remount-ro", "/", "--", *command]))


def _expand(text, given):
    """Kubernetes replaces $(NAME) if it knows the name, and reads $$ as $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: given.get(found[1], found[0]) if found[1] else "$", text)
