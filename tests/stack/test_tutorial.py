"""The tutorial, followed to the letter, with every service real.

With SCREENSHOTS set to a folder, this test leaves the tutorial's pictures there.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import processes
from tests.manual import ROOT, code, parse_yaml
from tests.manual_reader import Reader
from tests.processes import wait_for
from tests.stack import browser
from tests.stack.running_up import answers, running_up


class TutorialReader(Reader):
    """It also types `ctrflow up`, and waits wherever the tutorial says to."""

    def type(self, line):
        if line.startswith("ctrflow up"):
            self.up = self.enter_context(running_up(SimpleNamespace(config="ads.yaml", folder=Path.cwd())))
            self.url = self.up.server
            assert answers(f"{self.url}/v2/models/ads/versions/1/ready")  # as soon as `up` is ready
            return self.up.output
        printed = super().type(line)
        if line.endswith("--days 8"):
            wait_for(lambda: answers(f"{self.url}/v2/models/ads/versions/2/ready"), 400, pause=0.5)
            self.look_at_the_pages()
        if line.startswith("ctrflow rollback"):
            wait_for(lambda: processes.call(f"{self.url}/health")[1]["version"] == "1")
        return printed

    def command(self, *words):
        return processes.ctrflow(*words)  # each starts Prefect, or finds that of `up`, by itself

    def look_at_the_pages(self):
        def promotions(flow):
            return [run for run in self.up.runs(flow, "COMPLETED") if run["state_name"] == "Promoted"]

        assert promotions(
            "train"
        )  # the run before `up` had a Prefect server of its own, on the same database
        (retrain,) = wait_for(lambda: promotions("retrain"), pause=1)
        with browser.open_page() as page:
            wait_for(lambda: page.goto(self.url) and "Version 2 is live" in page.inner_text("body"), pause=1)
            browser.picture(page, "tutorial-status")
            page.goto(self.up.link("Prefect"))
            page.goto(f"{self.up.prefect}/v2/runs/flow-run/{retrain['id']}")
            browser.expect(page.get_by_text("Promoted", exact=True).first).to_be_visible()
            browser.picture(page, "tutorial-run")


@pytest.mark.slow
def test_the_tutorial_can_be_followed(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "shop/examples")
    monkeypatch.chdir(tmp_path / "shop")
    monkeypatch.setenv("CTRFLOW_HOME", ".ctrflow")
    with TutorialReader() as reader:
        reader.follow("tutorial")
        assert "once it has a champion" not in reader.up.output
    assert "the champion is version 2" in reader.output["ctrflow status ads"]

    drafted, shown = parse_yaml(Path("ads.yaml").read_text()), parse_yaml(code("tutorial", "yaml")[0])
    assert {key: drafted[key] for key in shown} == shown
