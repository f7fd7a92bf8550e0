"""A reader who follows a page of the manual in the current folder. CONTRIBUTING.md has the conventions."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from ctrflow.config.loading import load_config
from tests import forks, processes
from tests.manual import IN_THE_CONFIG, blocks, parse_yaml, shell_lines

# By how a line starts. tests/test_manual.py checks that the parser takes those of ctrflow.
NOT_TYPED = {
    r"make |source |python3\.11 |env/bin/pip |pip |#": "installs, as .ci/run and tests/test_packaging.py do",
    r"mkdir |cp |cd ": "makes the folder in which the test starts",
    r"python benchmarks/|ctrflow fit CONFIG": "is a benchmark",
    r"ctrflow up ": "runs in tests/stack",
    r"ctrflow serve .*--device cuda": "needs a GPU, and runs in tests/bundle/test_gpu.py",
    r"\S+ compute-sanitizer ": "needs a GPU, and NVIDIA's toolkit",
    r"ctrflow deploy |ctrflow serve .*--host |prefect ": "runs in tests/infra",
    r"for name|    echo|done|docker ": "needs Docker, and tests/infra starts its services without",
    r"kubectl ": "runs in tests/infra/test_kubernetes.py",
    r"torchrun ": "runs in tests/training/test_launch.py",
    r"dask ": "runs in tests/features/test_cluster.py",
    r"tritonserver ": "runs in tests/serving/test_triton.py",
}
ELSEWHERE = ("kernels", "cache", "models")  # tests/test_examples.py runs their Python
# Shown lines whose words, and not only their numbers, depend on the machine or on the last digits of weights.
_VARYING = re.compile(r"Relies on|Cache|Slices| +too close to tell")


def is_typed(line):
    return not any(re.match(start, line) for start in NOT_TYPED)


def merged(config, changes):
    if not (isinstance(config, dict) and isinstance(changes, dict)):
        return changes
    return config | {key: merged(config.get(key), value) for key, value in changes.items()}


def change_config(changes):
    path = Path("ads.yaml")
    path.write_text(json.dumps(merged(parse_yaml(path.read_text()), changes)))
    load_config(path)


def outline(text):
    """The text without its numbers, its stages' hashes and its spacing."""
    return re.sub(r"[0-9a-f]{16}|[-+]?\d[\d,.]*(e[-+]\d+)?|\s+", "", text)


class Reader(ExitStack):
    """`output` has what each typed line printed. A `text` block must be a part of the latest output."""

    def __init__(self):
        super().__init__()
        self.url, self.grpc, self.output, self.names = None, "", {}, {}
        self._server = self.enter_context(ExitStack())

    def follow(self, page):
        latest = None
        for language, text in blocks(page, "sh", "python", "yaml", "text"):
            if language == "text" and latest is not None:
                shown = [line for line in text.splitlines() if not _VARYING.match(line)]
                parts = (part for line in shown for part in line.split("…"))
                assert [part for part in parts if outline(part) not in outline(latest)] == [], latest
            latest = None
            if language == "sh":
                printed = [self.type(line) for line in shell_lines(text)]
                latest = None if None in printed else "".join(printed)
            elif language == "yaml" and text.startswith(IN_THE_CONFIG):
                change_config(parse_yaml(text))
            elif language == "python" and page not in ELSEWHERE:
                latest = self.execute(text) or None

    def type(self, line):
        """Returns what the line prints, or None if it is not typed."""
        if is_typed(line):
            self.output[line] = self._run(*shlex.split(line))
            return self.output[line]

    def execute(self, code):
        printed = []
        self.names["print"] = lambda *values: printed.append(" ".join(map(str, values)))
        exec(code.replace("127.0.0.1:8001", self.grpc), self.names)
        return "\n".join(printed)

    def _run(self, program, *words):
        if program == "python":
            return subprocess.check_output([sys.executable, *words], text=True)
        if program == "curl":
            address = self.url + words[0].removeprefix("127.0.0.1:8000")
            today = (re.sub(r"\d{4}-\d\d-\d\d", f"{datetime.now(UTC):%Y-%m-%d}", word) for word in words[1:])
            command = [processes.program("curl"), "-sf", "--noproxy", "*", address, *today]
            return subprocess.check_output(command, text=True)
        assert program == "ctrflow", f"{program} is neither run nor listed in NOT_TYPED"
        if words[0] == "serve":
            self._server.close()
            server = self._server.enter_context(processes.serving(*words[1:]))
            self.url, self.grpc = server.url, server.grpc
            return server.log
        done = self.command(*words)
        assert done.returncode == 0, done.stderr
        return done.stderr + done.stdout

    def command(self, *words):
        return forks.ctrflow(*words)
