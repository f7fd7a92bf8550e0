"""Each task page of the manual can be followed, and shows the output that the product gives.

tests/stack/test_tutorial.py follows the tutorial, which has the README's commands too.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import ctrflow
from ctrflow.bundle.format.manifest import bundle_digest
from tests.manual import IN_THE_CONFIG, PAGES, ROOT, blocks, code, shell_lines
from tests.manual_reader import ELSEWHERE, Reader, change_config, is_typed
from tests.registry.versions import create_registry

pytestmark = pytest.mark.slow


def has_steps(page):
    return (
        any(is_typed(line) for text in code(page, "sh") for line in shell_lines(text))
        or any(text.startswith(IN_THE_CONFIG) for text in code(page, "yaml"))
        or (page not in ELSEWHERE and blocks(page, "python"))
    )


@pytest.fixture
def reader(tmp_path, tmp_path_factory, monkeypatch, prefect_url):
    """A reader in the tutorial's folder, where version 1 is the champion. Trainings are cut short."""
    pytest.importorskip("tritonclient.grpc", reason="needs the dev extra")
    monkeypatch.setenv("CTRFLOW_HOME", ".ctrflow")
    shop = tmp_path_factory.getbasetemp() / "shop-of-the-manual"
    if not shop.exists():
        shutil.copytree(ROOT / "examples", tmp_path / "first/examples")
        monkeypatch.chdir(tmp_path / "first")
        create_registry()
        with Reader() as first:
            first.type("python examples/click_log.py")
            first.type("ctrflow init logs/ --label clicked -o ads.yaml")
            change_config({"train": {"epochs": 2}, "retrain": {"settle": "0.01s"}})
            first.type("ctrflow run ads.yaml")
        (tmp_path / "first").rename(shop)
    monkeypatch.chdir(shutil.copytree(shop, tmp_path / "shop"))
    with Reader() as made:
        yield made


def check_scoring(reader):
    printed = np.float32(reader.output["ctrflow predict ads new-rows.csv"].split()[-5:])
    for scores in (reader.names["scores"], pl.read_parquet("scores.parquet")["score"]):
        np.testing.assert_allclose(scores, printed, atol=1e-3)  # live features age between the calls


def check_serving(reader):
    single, ranked = (json.loads(text) for line, text in reader.output.items() if line.startswith("curl"))
    scores = reader.names["scores"]  # of the same three candidates, over gRPC
    assert single["predictions"] == pytest.approx(scores[:1], abs=1e-3)
    assert ranked["predictions"] == pytest.approx(scores[ranked["indices"]], abs=1e-3)
    assert Path("model_repository/ads/config.pbtxt").exists()


def check_live(reader):
    scored, posted = (json.loads(text) for line, text in reader.output.items() if line.startswith("curl"))
    assert (scored["predictions"][1] > 1.5 * scored["predictions"][0], posted) == (True, {"accepted": 1})
    assert len(pl.read_csv("scores.csv")) == 60_000


def check_promotion(reader):
    assert "the champion is version 1" in reader.output["ctrflow status ads"]


def check_experiments(reader):
    """`fit` makes the very bundle that the flow has registered, so each reuses the other's stages."""
    assert bundle_digest(ctrflow.fit("ads.yaml").folder) == bundle_digest(ctrflow.load("ads").folder)
    assert ctrflow.compare("ads.yaml", saved="best", again="best-again")["again"].verdict == "same"


CHECKS = {
    "experiments": check_experiments,
    "scoring": check_scoring,
    "serving": check_serving,
    "live": check_live,
    "promotion": check_promotion,
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in ("README", "tutorial") and has_steps(page)]
)
def test_the_page_can_be_followed(reader, page):
    reader.follow(page)
    CHECKS.get(page, bool)(reader)
