"""A real Kubernetes API server on loopback. It has no nodes, so it stores objects and runs none."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.processes import free_port, program, running, wait_for

TOKEN = "kubernetes-token-of-the-test"


@contextmanager
def api_server(folder):
    """Yields the variables under which kubectl uses this server, and never a developer's own."""
    etcd, apiserver, kubectl = map(program, ("etcd", "kube-apiserver", "kubectl"))
    clients, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    subprocess.run(
        [program("openssl"), "genrsa", "-out", folder / "key.pem"], check=True, capture_output=True
    )
    (folder / "tokens.csv").write_text(f"{TOKEN},test,1,system:masters\n")
    commands = [
        f"""{etcd} --data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}""",
        f"""{apiserver} --etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=.
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=test
        --service-account-key-file=key.pem --service-account-signing-key-file=key.pem""",
    ]
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for command in commands:
            processes.append(
                stack.enter_context(running(command.split(), cwd=folder, stdout=log, stderr=log))
            )
            stack.callback(processes[-1].kill)

        def is_ready():
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()
            asking = [kubectl, "get", "--raw=/readyz"]
            return subprocess.run(asking, env=variables, capture_output=True).returncode == 0

        wait_for(is_ready, pause=0.5)
        yield variables
