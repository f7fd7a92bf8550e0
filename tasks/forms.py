"""Links to the dashboard's run forms, which a report offers in place of terminal commands."""

from collections.abc import Mapping
from typing import NamedTuple

from ctrflow.markdown import as_text
from ctrflow.registry.versions import open_model
from ctrflow.tasks.links import form_url, mlflow_model_url


class Form(NamedTuple):
    """The form that starts one of a model's flows."""

    flow: str
    parameters: Mapping[str, object] | None = None  # None keeps the deployment's parameters

    @classmethod
    def to_promote(cls, name: str, version: int, challenger: bool = False) -> "Form":
        """Returns the form that makes a version the champion, or the challenger."""
        return cls("promote", {"name": name, "version": version, "challenger": challenger})

    @classmethod
    def to_approve(cls, name: str, version: int) -> "Form":
        """Returns the form that approves a version. A link to it may be followed after the wait has ended."""
        return cls("promote", {"name": name, "version": version, "if_waiting": True})

    def link(self, name: str, title: str) -> str | None:
        """Returns a Markdown link to this form of the model `name`, or None if its flow is not deployed."""
        url = form_url(self.flow, name, self.parameters)
        return url and f"[{title}]({url})"


def with_forms(markdown: str, name: str, version: int | None) -> str:
    """Returns a report in which a link stands for each command that the dashboard can run too.

    Reasons and errors are worded for a terminal. The commands that are looked for are built from `name` and
    `version`, so no link takes anything from the report's text. A command that has no form stays.
    """
    forms = {
        "ctrflow run": (Form("train"), "the train flow"),
        "ctrflow clean": (Form("clean"), "the clean flow"),
        f"ctrflow rollback {name}": (Form("rollback"), "the rollback flow"),
    }
    promote = f"ctrflow promote {name} {version}"
    if version and as_text(promote) in markdown:
        with open_model(name) as model:
            to_champion = Form.to_approve if version in model.approvable() else Form.to_promote
        forms[promote] = to_champion(name, version), "the promote flow"
        forms[f"{promote} --challenger"] = Form.to_promote(name, version, True), "promote as the challenger"
    for command, (form, title) in forms.items():
        if (quoted := as_text(f"`{command}`")) in markdown and (link := form.link(name, title)):
            markdown = markdown.replace(quoted, link)
    versions = f"[the versions in MLflow]({mlflow_model_url(name)})"
    return markdown.replace(as_text(f"ctrflow status {name}"), versions)
