"""A user's way through the two dashboards, in a real browser.

With SCREENSHOTS set to a folder, it leaves the pictures for docs/images there.
"""

import os
import re
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.processes import program

WAIT = 180_000  # ms


@contextmanager
def open_page():
    """No page may ask anything of another host."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium"), args=["--no-proxy-server"])
        context, elsewhere = browser.new_context(viewport={"width": 1280, "height": 800}), []
        context.route(
            re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda r: (elsewhere.append(r.request.url), r.abort())
        )
        context.set_default_timeout(WAIT)
        expect.set_options(timeout=WAIT)
        yield context.new_page()
        browser.close()
    assert elsewhere == []


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.get_by_text("file://").evaluate_all("paths => paths.forEach(path => path.remove())")
        page.wait_for_timeout(1500)
        page.screenshot(path=f"{folder}/{name}.png")


def sign_in(page, link):
    """One click on a printed address. The secret does not stay in the address bar."""
    assert page.goto(link.partition("?")[0]).status == 401
    assert "the address that `ctrflow up` printed" in page.content()
    assert page.goto(link).ok and "secret" not in page.url


def start_from_the_form(page, prefect, flow):
    """Returns once the run has promoted its version."""
    assert "/v2/" in page.url  # signing in leads to the current interface
    page.get_by_role("link", name="Deployments").first.click()
    expect(page.get_by_role("row").filter(has_text="ctrflow-retrain")).to_contain_text("At 03:00 AM")
    picture(page, "deployments")
    page.get_by_role("row").filter(has_text=flow).get_by_role("link", name="ads").first.click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("menuitem", name=re.compile("custom", re.I)).click()
    expect(page.get_by_text("The path of the pipeline's YAML file")).to_be_visible()
    expect(page.get_by_role("textbox", name="config")).to_have_value(re.compile(r"ads\.yaml$"))
    return submit(page, prefect, "Promoted")


def submit(page, prefect, outcome):
    """Submits the open run form. Returns the run's id once its page shows that it has ended in `outcome`."""
    with page.expect_response(re.compile("create_flow_run")) as created:
        page.get_by_role("button", name="Submit").click()
    run = created.value.json()["id"]
    page.goto(f"{prefect}/v2/runs/flow-run/{run}")
    expect(page.get_by_text(re.compile(f"^({outcome}|Failed|Crashed)$")).first).to_have_text(outcome)
    return run


def follow_the_report_to_mlflow(page, run, version):
    page.reload()
    expect(page.get_by_text(re.compile(r"split\s+done in"))).to_be_attached()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name=re.compile("retrain-ads")).first.click()
    expect(page.get_by_role("heading", name=f"retrain: ads, version {version}: promoted")).to_be_visible()
    page.goto(page.get_by_role("link", name="Open its run in MLflow").get_attribute("href"))
    expect(page.get_by_role("link", name="ctrflow-retrain")).to_have_attribute("href", re.compile(run))
    its_run = page.url
    page.goto(page.get_by_role("link", name="ctrflow-retrain").get_attribute("href"))
    expect(page.get_by_text("Promoted", exact=True).first).to_be_visible()
    assert "/v2/" in page.url and "V1 UI will be removed" not in page.content()

    page.goto(its_run.replace("?", "/artifacts/plots/roc.png?"))
    page.wait_for_function(
        "[...document.images].some(i => i.naturalWidth > 300 && /^(blob|data:image.png)/.test(i.src))"
    )
    picture(page, "plots")
    page.goto(re.sub("#.*", "#/models/ads", its_run))
    expect(page.get_by_role("row").filter(has_text=f"Version {version}")).to_contain_text(
        re.compile(r"@\s*champion")
    )
