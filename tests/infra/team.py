"""The services of infra/compose.yaml as local processes: its own commands and variables, with each
container's address put on loopback. PostgreSQL and SeaweedFS are real, and the services share only /traffic.
"""

import base64
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ctrflow.cache_folders import cache_folder
from tests.infra.files import INFRA, SECRETS, compose
from tests.processes import call_prefect, free_port, is_listening, program, wait_for
from tests.tables import postgres_server

PORTS = {"postgres": 5432, "s3": 8333, "prefect": 4200, "mlflow": 5000, "server": 8000, "valkey": 6379}
LOGIN = {
    "Authorization": "Basic " + base64.b64encode(f"admin:{SECRETS['PREFECT_PASSWORD']}".encode()).decode()
}
TOKEN = {"Authorization": f"Bearer {SECRETS['CTRFLOW_TOKEN']}"}


class Team:
    """`serving_install` is the environment of the image ctrflow-serving, which only the server needs."""

    def __init__(self, folder, stack, serving_install=None):
        self.folder, self._stack, self._services = folder, stack, compose()
        self._serving_install, self._processes = serving_install, {}
        self.ports = {name: free_port() for name in PORTS}
        self.pipelines = shutil.copytree(INFRA / "pipelines", folder / "pipelines")
        (config := self.pipelines / "ads.yaml").write_text(self.local(config.read_text()))
        self.api = f"http://127.0.0.1:{self.ports['prefect']}/api"

    def local(self, text):
        ports = {str(port): self.ports[name] for name, port in PORTS.items()}
        text = re.sub(rf"\b({'|'.join(PORTS)})(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), text)
        text = (
            text.replace("/etc/", f"{INFRA}/")
            .replace("$$", "$")
            .replace("/traffic", f"{self.folder}/traffic")
        )
        return text.replace("/pipelines", str(self.pipelines)).replace("=/data", "=.")

    def environment(self, service):
        (own := self.folder / service).mkdir(exist_ok=True)
        image = {
            "HOME": str(own),
            "CTRFLOW_HOME": str(own),
            "XDG_CACHE_HOME": str(cache_folder().parent),  # compiling anew would take each service a minute
            "PREFECT_UI_ENABLED": "false",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        install = Path(sys.prefix)
        if self._serving_install and self._services[service]["image"] == "ctrflow-serving":
            install, image["PYTHONPATH"] = self._serving_install, ""
        image["PATH"] = f"{install / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return (
            os.environ | image | {k: self.local(v) for k, v in self._services[service]["environment"].items()}
        )

    def start(self, service, before=(), after=()):
        command = [*before, *map(self.local, self._services[service]["command"]), *after]
        return self._start(service, command, env=self.environment(service), cwd=self.folder / service)

    def stop(self, service):
        _end(self._processes[service], signal.SIGKILL)

    def start_store(self):
        inner = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        options = [*inner, f"-s3.port.grpc={free_port()}", "-volume.minFreeSpace=0", "-volume.max=50"]
        self.start("s3", [program("weed")], options)

    def wait_for_buckets(self):
        wait_for(lambda: is_listening(self.ports["s3"]) and self.start("buckets").wait() == 0)

    def start_postgres(self):
        self._stack.enter_context(postgres_server(SECRETS["POSTGRES_PASSWORD"], self.ports["postgres"]))
        address = ["-h", "127.0.0.1", "-p", str(self.ports["postgres"])]
        self._login = {
            "args": [*address, "-U", "ctrflow"],
            "env": {"PGPASSWORD": SECRETS["POSTGRES_PASSWORD"]},
        }
        self.sql("psql", "-f", INFRA / "databases.sql", "postgres")

    def start_backends(self, *dashboards):
        """Starts S3, PostgreSQL and the named ones of Prefect and MLflow, and waits for them."""
        self.start_store()
        self.start_postgres()
        for service in dashboards:
            self.start(service, after=["--workers=1"] * (service == "mlflow"))
        self.wait_for_buckets()
        wait_for(lambda: all(is_listening(self.ports[service]) for service in dashboards))

    def s3(self):
        import s3fs

        keys = {"key": SECRETS["AWS_ACCESS_KEY_ID"], "secret": SECRETS["AWS_SECRET_ACCESS_KEY"]}
        address = f"http://127.0.0.1:{self.ports['s3']}"
        return s3fs.S3FileSystem(endpoint_url=address, use_listings_cache=False, **keys)

    def pause_schedules(self):
        """One of them might otherwise fire during the test."""
        for deployment in call_prefect(f"{self.api}/deployments/filter", {}, LOGIN):
            call_prefect(f"{self.api}/deployments/{deployment['id']}/pause_deployment", {}, LOGIN)

    def sql(self, tool, *words):
        return subprocess.check_output(
            [program(tool), *self._login["args"], *words], env=self._login["env"], text=True
        )

    def run(self, flow, **parameters):
        deployment = call_prefect(f"{self.api}/deployments/name/ctrflow-{flow}/ads", None, LOGIN)["id"]
        run = call_prefect(
            f"{self.api}/deployments/{deployment}/create_flow_run", {"parameters": parameters}, LOGIN
        )["id"]

        def ended():
            state = call_prefect(f"{self.api}/flow_runs/{run}", None, LOGIN)["state"]
            return state if state["type"] in ("COMPLETED", "FAILED", "CRASHED") else None

        assert (state := wait_for(ended, 400, pause=0.5))["type"] == "COMPLETED", state["message"]
        return call_prefect(f"{self.api}/artifacts/{flow}-ads/latest", None, LOGIN)["data"]

    def deployments(self):
        found = call_prefect(f"{self.api}/deployments/filter", {}, LOGIN)
        keys = ("name", "parameters", "tags", "work_pool_name", "work_queue_name", "pull_steps", "flow_id")
        return {d["entrypoint"]: [*map(d.get, keys), [s["schedule"] for s in d["schedules"]]] for d in found}

    def _start(self, service, command, **options):
        with (self.folder / f"{service}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        self._processes[service] = process
        self._stack.callback(_end, process, signal.SIGKILL)
        return process


def _end(process, number):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    process.wait()
