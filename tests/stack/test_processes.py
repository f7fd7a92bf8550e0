"""One supervised process, and its log."""

import os
import subprocess
import sys
from functools import partial

from ctrflow import warning_feed
from ctrflow.stack import logs
from ctrflow.stack.health import route_answers
from ctrflow.stack.processes import SupervisedProcess
from tests.processes import free_port, is_listening, running, wait_for


def web_server_as_a_grandchild(port, folder):
    server = f"'{sys.executable}' -m http.server {port} --bind 127.0.0.1 --directory '{folder}'"
    return ["sh", "-c", f"{server} & echo $$ > '{folder}/pid'; wait"]


def test_a_process_is_ready_once_its_route_answers_and_its_children_end_with_it(tmp_path):
    port = free_port()
    is_healthy = partial(route_answers, f"http://127.0.0.1:{port}/")
    process = SupervisedProcess("a", web_server_as_a_grandchild(port, tmp_path), os.environ, is_healthy)
    assert not process.is_ready()
    process.start()
    try:
        wait_for(process.is_ready)
        os.kill(int((tmp_path / "pid").read_text()), 9)
        wait_for(lambda: process.status == -9)
        assert is_healthy() and not process.is_ready()
        process.check()
        wait_for(lambda: not is_listening(port) and process.is_restart_due)
    finally:
        process.terminate()
        process.wait()


def test_a_process_and_its_children_end_when_their_supervisor_is_killed(tmp_path):
    port = free_port()
    supervisor = f"""
import os
from ctrflow.stack.processes import SupervisedProcess
process = SupervisedProcess("a", {web_server_as_a_grandchild(port, tmp_path)!r}, os.environ, bool)
process.start()
input()
"""
    with running([sys.executable, "-c", supervisor], stdin=subprocess.PIPE) as process:
        wait_for(lambda: is_listening(port))
        process.kill()
    wait_for(lambda: not is_listening(port))


WARN = """
import logging
from ctrflow.warning_feed import feed_warnings_to_up
feed_warnings_to_up()
logging.basicConfig(level="INFO")
print("Warning: only printed")
logging.getLogger("library").warning("not ours")
(log := logging.getLogger("ctrflow.data")).info("progress")
log.warning("in two\\nlines")
for _ in range(20):
    log.error("repeated", exc_info=ValueError())
"""


def test_only_our_new_warnings_are_shown_and_the_files_stay_small(home, monkeypatch):
    shown = []
    monkeypatch.setattr(logs.log, "warning", lambda _, when, name, text: shown.append(text))
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 400)
    monkeypatch.setattr(warning_feed, "MAX_FEED_BYTES", 100)
    (home / "logs").mkdir(parents=True)
    (feed := home / "logs/worker.warnings").write_text('"of an earlier start"\n')
    process = SupervisedProcess("the worker", [sys.executable, "-c", WARN], os.environ, bool)
    process.start()
    process.wait()
    process.check()
    process.log.relay_warnings()
    assert (feed.stat().st_size, process.log.path.stat().st_size) == (0, 100)
    for text in ('"cut sho\n"in two', ' halves"\n'):
        with feed.open("a") as file:
            file.write(text)
        process.log.relay_warnings()
    assert shown == ["in two\nlines", "repeated", "in two halves"]
