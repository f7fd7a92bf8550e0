"""The report that a flow run leaves in Prefect: its result or its failure, and links to where one acts."""

from collections.abc import Iterator
from pathlib import Path

from ctrflow.data.sources.urls import without_secrets
from ctrflow.environment import home
from ctrflow.markdown import as_text, table
from ctrflow.registry.tracking import RunIds
from ctrflow.tasks.forms import Form
from ctrflow.tasks.links import mlflow_run_url
from ctrflow.tasks.reporting import leave_artifact, not_fatal
from ctrflow.tasks.results import Result


def leave_report(flow: str, result: Result, place: RunIds | None) -> None:
    """Leaves a flow's result as a Markdown artifact, with a link to the MLflow run at `place`."""
    version = f", version {result.version}" if result.version else ""
    lines = [f"# {flow}: {as_text(result.name)}{version}: {result.label}", "", as_text(result.sentence)]
    lines += _links(result.name, _next_steps(result), place)
    if figures := result.figures():
        lines += table("Metrics", ["Metric", "Value"], figures.items())
    markdown = "\n".join([*lines, *result.details()]) + "\n"
    leave_artifact(flow, result.name, result.version, markdown, result.caption)


def leave_failure_report(flow: str, name: str, cause: str, place: RunIds | None) -> None:
    """Leaves the `cause` of a flow's failure as a Markdown artifact. `place` is its MLflow run, if any."""
    lines = [f"# {flow}: {as_text(name)}: failed", "", as_text(cause)]
    lines += _links(name, {f"Run {flow} again": Form(flow)}, place)
    leave_artifact(flow, name, None, "\n".join(lines) + "\n", f"failed. {cause}")


def for_dashboard(text: str, base: Path | None) -> str:
    """Returns a message without secrets, and without the folders that only the worker's machine has.

    A file is then named as the config in the folder `base` would name it.
    """
    text = without_secrets(text).replace(f"{home()}/", "CTRFLOW_HOME/")
    return text.replace(f"{base}/", "") if base and base != base.parent else text


def _next_steps(result: Result) -> dict[str, Form]:
    """Returns the forms with which a person acts on this outcome, by their titles."""
    if not result.version:
        return {}
    promote = Form.to_promote(result.name, result.version)
    overrule = {f"Promote version {result.version} all the same, bypassing the gate": promote}
    steps = {
        "waiting": {f"Approve version {result.version}": Form.to_approve(result.name, result.version)},
        "rejected": overrule,
        "held": {"Retrain, once the data is repaired": Form("retrain"), **overrule},
        "stuck": {"Train from scratch on all files": Form("train")},
        "drift": {"Retrain now": Form("retrain")},
    }
    return steps.get(result.label, {})


def _links(name: str, forms: dict[str, Form], place: RunIds | None) -> Iterator[str]:
    """Yields a list of links to those of the `forms` that are deployed, and to the MLflow run."""
    yield ""
    with not_fatal("a report's links"):
        yield from (f"- {link}" for title, form in forms.items() if (link := form.link(name, title)))
    if place:
        yield f"- [Open its run in MLflow]({mlflow_run_url(place)})"
