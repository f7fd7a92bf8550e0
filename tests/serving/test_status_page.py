"""The status page and Swagger UI, from a real server and in a real browser.

With SCREENSHOTS set to a folder, these tests leave the picture for docs/status.md there.
"""

import base64
import html
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tritonclient.grpc
from playwright.sync_api import expect

from ctrflow.registry.versions import CHALLENGER, CHAMPION, open_model
from ctrflow.serving.status.monitor_notes import MonitorNote
from tests.processes import CTRFLOW, call, free_port, is_listening, running, serving, wait_for
from tests.registry.versions import add_version, create_registry
from tests.serving import status_scene as scene
from tests.serving.traffic import ROWS, score
from tests.stack.browser import open_page, picture

TOKEN = "a token: with a colon"
MARKUP = "<img src=x onerror=alert(1)></title><script>alert(2)</script>{{ 7 * 7 }}"


def text_of(url):
    status, page, _ = call(url)
    assert status == 200, page
    bare = re.sub(r"(?s)<style>.*?</style>|<[^>]+>", "", page.decode())
    return " ".join(html.unescape(bare).split())


@pytest.fixture
def model(built, tmp_path):
    """Version 3 replaced 1, and was rolled back. Version 2 then passed the gate, and waits."""
    for number in (1, 2, 3):
        add_version(built, tmp_path, number)
    with open_model("ads") as registered:
        registered.settle(1, None, CHAMPION, "there was no champion, and it passed every check")
        registered.settle(3, 1, CHAMPION, "its log loss is 0.4% lower than the champion's")
        registered.rollback()
        registered.lift_withdrawal(3)  # all three have the same weights
        registered.settle(2, 1, CHALLENGER, "its log loss is 0.9% lower than the champion's")
        yield registered


@pytest.mark.slow
def test_the_page_in_a_browser(model, monkeypatch):
    scene.add_traffic(model)
    scene.note_ab_test(model, scene.ab_test(1, 2))
    scene.note_run(model, "retrain", "waiting", "its log loss is 0.9% lower than the champion's")
    scene.note_run(model, "monitor", "no drift", "in 50,000 rows of the request log, nothing has drifted")
    monkeypatch.setenv("PREFECT_UI_URL", "http://127.0.0.1:4200")
    with serving("ads", "--canary", 10) as server, open_page() as page:
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.set_viewport_size({"width": 1280, "height": 1250})
        page.goto(server.url)
        picture(page, "status")
        expect(page.locator("#live")).to_contain_text("Version 1 is live")
        expect(page.locator("#live")).to_contain_text("Version 2 answers 10% of the routing keys")
        expect(page.locator("#attention h3")).to_have_text(["Version 2 won its A/B test"])
        expect(page.locator("#history b")).to_have_text(
            [
                "New challenger: version 2",
                "Rolled back to version 1",
                "The gate promoted version 3",
                "The gate promoted version 1",
            ]
        )
        expect(page.get_by_role("link", name="Roll back")).to_have_count(0)  # version 1 was the first
        expect(page.locator("#ab-test tr").nth(1)).to_have_text(re.compile(r"Users\s*18,000\s*2,000"))
        for span, title in (("30d", "30 days"), ("7d", "7 days"), ("24h", "24 hours")):
            page.get_by_role("link", name=span).click()
            expect(page.locator("#traffic h2")).to_have_text(f"The last {title}")
            expect(page.locator("svg")).to_have_count(5)
        expect(page.locator("#errors tr").first).to_have_text(re.compile(r"503 overloaded.*27,000"))

        scene.note_run(model, "retrain", "failed", MARKUP + "x" * 300, link="javascript:alert(3)")
        MonitorNote(time="2030-01-01T00:00Z", version=1, drift=MARKUP, link=f'http://a/">{MARKUP}').write(
            model
        )
        page.set_viewport_size({"width": 320, "height": 640})
        wait_for(lambda: MARKUP in text_of(f"{server.url}/?last=24h"))
        page.reload()
        expect(page.locator("#attention p", has_text=MARKUP)).to_have_count(2)
        assert page.locator("img, script, form, [href^=javascript]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert complaints == []


@pytest.mark.slow
def test_under_a_token_a_browser_signs_in_and_scores_the_example(built):
    with serving(built.bundle, env=os.environ | {"CTRFLOW_TOKEN": TOKEN}) as server, open_page() as page:
        login = {"username": "anyone", "password": TOKEN}
        page = page.context.browser.new_context(http_credentials=login).new_page()
        asked, complaints = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(server.url)
        page.get_by_role("link", name="API").click()
        page.get_by_role("button", name="Authorize").first.click()
        page.get_by_label("auth-bearer-value").fill(TOKEN)
        page.get_by_role("button", name="Apply credentials").click()
        page.get_by_role("button", name="Close").last.click()
        for path in ("/invocations", "/v2/models/ads/versions/{version}/infer"):
            operation = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
            operation.locator(".opblock-summary-control").click()
            operation.get_by_role("button", name="Execute").click()
            answer = operation.locator(".live-responses-table .response")
            expect(answer.locator(".response-col_status")).to_have_text("200")
            found = json.loads(answer.locator(".highlight-code pre").inner_text())
            assert 0 < (found.get("predictions") or found["outputs"][0]["data"])[0] < 1
        assert complaints == [] and all(url.startswith(server.url) for url in asked)


def test_a_browsers_login_opens_only_the_pages(built):
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(f"name:{password}".encode()).decode()}

    with serving(built.bundle, env=os.environ | {"CTRFLOW_TOKEN": TOKEN}) as server:
        tries = [
            {},
            basic("wrong"),
            {"Authorization": "Basic é"},
            basic(TOKEN),
            {"Authorization": f"Bearer {TOKEN}"},
        ]
        for path in ("/", "/docs", "/docs/swagger-ui.css", "/openapi.json"):
            assert [call(server.url + path, None, sent)[0] for sent in tries] == [401, 401, 401, 200, 200]
            assert call(server.url + path)[2]["WWW-Authenticate"].startswith("Basic ")
        for path, body in (("/invocations", {"instances": ROWS}), ("/metrics", None), ("/", {})):
            status, _, headers = call(server.url + path, body, basic(TOKEN))
            assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")


def test_a_folder_has_a_page_which_other_sites_cannot_read_and_nobody_can_change(server):
    assert "A bundle's folder, so there is no registry" in text_of(server.url)
    assert call(server.url, None, {"Host": "example.com"})[0] == 403
    assert call(server.url, {})[0] == 405
    assert call(f"{server.url}/?last=../x")[0] == 400


def test_many_viewers_at_once_share_a_few_renderings(server):
    with ThreadPoolExecutor(20) as viewers:
        pages = list(viewers.map(lambda _: call(server.url)[:2], range(20)))
    assert {status for status, _ in pages} == {200} and len(set(pages)) < 5


@pytest.mark.slow
def test_refused_requests_need_attention_and_outlast_a_restart(model):
    model.promote(2)
    with serving("ads") as server:
        score(server)
        assert "Nothing needs attention" in text_of(server.url)
        for _ in range(5):
            call(f"{server.url}/invocations", {"instances": [ROWS[0] | {"price": "dear"}]})
    with serving("ads") as server:
        page = text_of(server.url)
    assert '5 of 6 requests failed (83.3%), all with 400 bad request: a bad value in "price".' in page
    assert "Version 2 is live" in page and "its log loss is 0.9% lower" in page


@pytest.mark.slow
def test_before_the_first_champion_the_page_says_why_and_only_liveness_passes(built, tmp_path):
    create_registry()
    port, grpc_port = free_port(), free_port()
    url, flags = (
        f"http://127.0.0.1:{port}",
        ["--wait", "--workers", 1, "--port", port, "--grpc-port", grpc_port],
    )
    with running([*CTRFLOW, "serve", "ads", *flags], stderr=subprocess.PIPE) as process:
        wait_for(lambda: is_listening(grpc_port))
        assert "There is no model to serve" in text_of(url)
        paths = ("/v2/health/live", "/v2/health/ready", "/health", "/metrics", "/v2/models/ads")
        assert [call(url + path)[0] for path in paths] == [200, 503, 503, 503, 503]
        assert call(f"{url}/invocations", {"instances": ROWS})[0] == 503
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
            assert client.is_server_live() and not (client.is_server_ready() or client.is_model_ready("ads"))
        add_version(built, tmp_path, 1)
        with open_model("ads") as model:
            model.settle(1, None, CHALLENGER, "it passed")
            wait_for(lambda: "Version 1 waits for approval It passed" in text_of(url))
            assert "ctrflow promote ads 1" in text_of(url) and "There is no model" not in text_of(url)
            model.promote(1)
        wait_for(lambda: "Version 1 is live" in text_of(url))
        assert call(f"{url}/invocations", {"instances": ROWS})[0] == 200
        process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_a_lost_registry_and_a_damaged_history_are_shown_with_all_that_is_still_known(model, home):
    with serving("ads") as server:
        assert "Rolled back to version 1" in text_of(server.url)
        (home / "traffic/ads").mkdir(parents=True)
        (home / "traffic/ads/other.sqlite").write_text("no database")
        (home / "mlflow.db").write_text("no database")
        page = wait_for(lambda: "The registry cannot be read" in (text := text_of(server.url)) and text)
    assert "other.sqlite cannot be read" in page and "Rolled back to version 1" in page


def test_a_stale_feed_needs_attention_until_an_event_comes(news):
    from tests.registry.versions import add_bundle

    create_registry()
    add_bundle(news.bundle)
    with open_model("ads") as model:
        model.promote(1)
    with serving("ads") as server:
        assert "The feed of events is stale" in text_of(server.url)
        events = call(f"{server.url}/openapi.json")[1]["paths"]["/events"]["post"]["requestBody"]["content"]
        for count, example in enumerate(events["application/json"]["examples"].values()):
            assert call(f"{server.url}/events", example["value"])[:2] == (200, {"accepted": count})
        wait_for(lambda: "Nothing needs attention" in text_of(server.url), 20)


@pytest.mark.slow
def test_a_bundle_that_has_not_recorded_its_newest_time_is_not_said_to_lack_times():
    with serving(Path(__file__).parents[1] / "stored/bundle-3") as server:
        assert "Trained through Not recorded" in text_of(server.url)
