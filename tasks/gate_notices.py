"""Announcing the gate's verdicts, so that a version that is judged again and again is announced once."""

from typing import ClassVar

from ctrflow.config.operations import Notice
from ctrflow.evaluation.gate.verdict import Verdict
from ctrflow.registry.notes import Note
from ctrflow.registry.versions import open_model
from ctrflow.tasks.reporting import announce, not_fatal

KEPT_HELD = 50  # the note has room for this many held versions


class Announced(Note):
    """The versions whose notice has reached Prefect, and still describes them."""

    KEY: ClassVar[str] = "announced"

    waiting: int | None = None  # a version that starts to wait takes the place of the one before
    held: tuple[int, ...] = ()

    def has(self, notice: Notice, version: int) -> bool:
        """Whether the version has been announced with this notice, which is `approval` or `held`."""
        return version == self.waiting if notice == "approval" else version in self.held

    def after(self, notice: Notice | None, version: int) -> "Announced":
        """Returns the note once the version has been announced with this notice, or no longer needs one."""
        waiting = version if notice == "approval" else None if self.waiting == version else self.waiting
        held = {*self.held, version} if notice == "held" else set(self.held) - {version}
        return Announced(waiting=waiting, held=tuple(sorted(held)[-KEPT_HELD:]))


def announce_verdict(name: str, version: int, verdict: Verdict) -> None:
    """Announces a promotion, or a version that waits or is held unless that has been announced before.

    The registry notes a notice only after Prefect has taken it. So if a run dies before that, or Prefect is
    down, the next judgement of the version sends the notice. If the registry is down, it is sent regardless.
    """
    if verdict.outcome == "promoted":
        announce("promotion", name, version, verdict.reason)
        return
    notice: Notice | None = "approval" if verdict.passed else "held" if verdict.is_held else None
    before = None
    with not_fatal("the question of which notices were sent", "the registry"), open_model(name) as model:
        before = Announced.read(model) or Announced()
    is_due = notice and not (before and before.has(notice, version))
    if notice and is_due and not announce(notice, name, version, verdict.reason):
        return
    if before and (after := before.after(notice, version)) != before:
        with not_fatal("the note of a notice", "the registry"), open_model(name) as model:
            after.write(model)
