"""What a user sees in MLflow's UI, as `ctrflow up` serves it."""

import os
import re
import socket
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from playwright.sync_api import expect

from ctrflow.config.promotion import PromotionConfig
from ctrflow.evaluation.reports.evaluation import Evaluation
from ctrflow.evaluation.stage import evaluate_bundle
from ctrflow.flows.guard import SECRET_VARIABLE, sign_in_url
from ctrflow.registry.experiments import runs_page
from ctrflow.registry.tracking import RunLog, log_run, operations_experiment, register
from ctrflow.registry.versions import open_model
from ctrflow.stack import steps
from ctrflow.stack.health import route_answers
from ctrflow.stack.processes import SupervisedProcess
from ctrflow.tasks.aliases import promote_by_hand, roll_back_by_hand
from ctrflow.tasks.promotion import promote_if_better
from ctrflow.tasks.run_log import StageFolders, describe_run
from tests.processes import wait_for
from tests.registry.versions import add_version, create_registry
from tests.stack.browser import open_page
from tests.synthetic import hand_over

MARKUP = "<img src=x> [a link](http://example.com/) **bold** | _x_"
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"


@contextmanager
def mlflow_of_up():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = SupervisedProcess(
            "MLflow",
            [sys.executable, "-m", "ctrflow.stack.mlflow_app"],
            os.environ | {SECRET_VARIABLE: "s3cret"},
            partial(route_answers, f"{address}/health"),
            listener,
        )
        server.start()
        try:
            yield server, address
        finally:
            server.terminate()
            server.wait()


def register_with_its_metrics(built):
    evaluation = evaluate_bundle(built.bundle, built.split, built.config.evaluation)
    handover, test = hand_over(built).folder, Evaluation.read(evaluation).metrics
    folders = StageFolders(built.split, built.profile, built.caches, built.bundle, evaluation, handover)
    return register(
        "ads", built.bundle, describe_run(built.config, folders, {}), test.auc, test.logloss, handover
    ), test


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder, f"mlflow-{name}.png"))


@pytest.mark.slow
def test_the_printed_address_leads_to_runs_curves_and_true_descriptions(built, tmp_path):
    create_registry()
    fragment = steps.prepare_registry(["ads"], os.environ).runs_page  # before the model's first run
    with mlflow_of_up() as (server, address):
        first, test = register_with_its_metrics(built)
        manual = built.config.model_copy(update={"promotion": PromotionConfig(approval="manual")})
        promote_if_better(built.config, first, built.source, built.split)
        promote_if_better(manual, add_version(built, tmp_path, 2), built.source, built.split)
        promote_by_hand("ads", None, False)
        roll_back_by_hand("ads", False)
        promote_by_hand("ads", add_version(built, tmp_path, 3), True)
        with open_model("ads") as model:
            model.withdraw_challenger(3, MARKUP)
            model._client.update_registered_model("ads", f"{model.read().description}\n\nAsk Ann first.")
            gate_reason = model.version(2).gate_reason
        drift = {"ctrflow.outcome": "drift", "ctrflow.reason": "city has drifted"}
        log_run(operations_experiment("ads"), "monitor", RunLog({"version": 1}, drift, [], {}, {}))
        log_run("shop", "tune", RunLog({}, {}, [], {}, {}))
        wait_for(server.is_ready)

        with open_page() as page:
            page.goto(sign_in_url(address, "s3cret") + fragment)
            check_the_runs(page, test)
            check_the_curves(page)
            page.goto(f"{address}/#/models/ads")
            check_the_model(page)
            page.get_by_role("link", name="Version 2").click()
            expect(page.get_by_text(re.compile(f"^Version 2 was rolled back on {TIME}"))).to_be_visible()
            expect(page.get_by_text(re.compile(f"^The gate passed it on {TIME}"))).to_contain_text(
                gate_reason
            )
            expect(page.get_by_role("row", name=re.compile(r"^ctrflow\.state "))).to_contain_text(
                "rolled back"
            )
            assert "waiting" not in page.locator("#root").inner_text()

            page.goto(sign_in_url(address, "s3cret") + runs_page(["ads", "shop"]))
            for text in ("version 1: live", "tune", "test/auc"):
                expect(page.get_by_text(text, exact=True)).to_be_in_viewport()
            picture(page, "two-models")
            page.goto(sign_in_url(address, "s3cret") + runs_page([operations_experiment("ads")]))
            for text in ("monitor: drift", "city has drifted"):
                expect(page.get_by_text(text, exact=True)).to_be_in_viewport()
            picture(page, "operations")


def check_the_runs(page, test):
    for name in ("version 1: live", "version 2: rolled back", "version 3: withdrawn"):
        expect(page.get_by_role("link", name=name)).to_be_in_viewport()
    for column, value in (("metrics.`test/auc`", test.auc), ("metrics.`test/logloss`", test.logloss)):
        expect(page.locator(f'.ag-cell[col-id="{column}"]', has_text=str(value)[:6])).to_be_in_viewport()
    reason = page.locator(".ag-cell", has_text="rolled back to version 1")
    expect(reason).to_be_in_viewport()
    wait_for(lambda: reason.bounding_box()["width"] > 400, 30)
    assert "secret" not in page.url
    picture(page, "runs")


def check_the_curves(page):
    page.get_by_role("link", name="version 1: live").click()
    expect(page.get_by_text(re.compile(f"^Version 1 is live, since {TIME}"))).to_be_visible()
    picture(page, "run")
    page.get_by_role("tab", name="Model metrics").click()
    titles = page.get_by_role("heading", level=4)
    for title in ("train_logloss", "validation_auc", "validation_logloss"):
        expect(titles.filter(has_text=title)).to_be_in_viewport()
    assert titles.first.inner_text() == "train_logloss"
    shown = page.locator("#root").inner_text()
    assert "Model registry" in shown and "Evaluation runs" not in shown
    expect(page.get_by_placeholder("Ask a question")).to_have_count(0)  # the assistant's panel
    picture(page, "curves")


def check_the_model(page):
    expect(page.get_by_text(re.compile(f"^Version 1 is live, since {TIME}"))).to_be_in_viewport()
    expect(page.get_by_text("Ask Ann first.")).to_be_visible()
    moves = page.get_by_role("listitem").filter(has_text=re.compile(TIME))
    expect(moves).to_have_count(6)
    expect(moves.first).to_contain_text(MARKUP)
    expect(moves.first.locator("img, a, strong, em")).to_have_count(0)
    expect(moves.nth(2)).to_contain_text("Version 1 went live again in place of version 2")
    expect(page.get_by_text("ctrflow.format")).to_be_visible()
    shown = page.locator("#root").inner_text()
    assert "ctrflow.moves" not in shown and "keeps the lines above" not in shown
    picture(page, "model")
