"""What needs a person's attention, each with the place where that person acts."""

from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from ctrflow.config.operations import DEFAULT_ERROR_RATE
from ctrflow.registry.entries import CHAMPION
from ctrflow.registry.notes import STUCK_AFTER
from ctrflow.registry.reference import Reference
from ctrflow.serving.status.facts import Facts, Registered
from ctrflow.serving.status.links import Links
from ctrflow.wording import length_of_time, moment, sentence

FEED_GRACE_SECONDS = 900  # a feed is stale once it is this far behind the model's lag, as in infra/alerts.yml
FAILURE_AGE = timedelta(days=7)  # an older failure stays in the table of runs, but is no longer an item
_TRAINING = ("train", "retrain", "tune")
_ERROR_ADVICE = {
    400: "Each answer tells its client what is wrong.",
    401: "Give the clients the server's token.",
    500: "The server's log has the tracebacks.",
    503: "If the server was overloaded, add workers or servers.",
}


class Action(NamedTuple):
    """A link, which the page leaves out if it has no address."""

    title: str
    address: str | None


class Item(NamedTuple):
    """One thing that needs attention."""

    title: str
    text: str
    actions: tuple[Action, ...] = ()
    command: str | None = None  # does the same from a terminal, and is shown if there is no dashboard
    is_fault: bool = False  # whether something is broken, and does not merely wait for a decision


def find_items(facts: Facts, links: Links) -> list[Item]:
    """Returns all that needs attention, with the faults first."""
    items = list(_of_the_traffic(facts))
    if facts.reference:
        items += _of_the_version(facts, facts.reference, links)
    if registered := facts.registered:
        items += _of_the_feed(registered, links)
        items += _of_the_runs(facts, registered, links)
        items += _of_the_candidates(facts.name, registered, links)
    return sorted(items, key=lambda item: not item.is_fault)


def _of_the_traffic(facts: Facts) -> Iterator[Item]:
    if (traffic := facts.last_hour) and traffic.has_too_many_errors(DEFAULT_ERROR_RATE):
        advice = _ERROR_ADVICE.get(traffic.causes[0].status, "")
        actions = Action("See all causes", "?last=1h#errors"), Action("Try a request", "docs")
        text = f"In the last hour, {traffic.error_summary}. {advice}"
        yield Item("Requests are being refused", text, actions, is_fault=True)
    if facts.history_error:
        yield Item("The traffic history does not work", facts.history_error, is_fault=True)


def _of_the_version(facts: Facts, reference: Reference, links: Links) -> Iterator[Item]:
    """Yields what keeps the server from serving the version that it was told to follow."""
    registered, in_mlflow = facts.registered, Action("Open MLflow", links.model())
    follows_champion = reference.version is None and reference.alias == CHAMPION
    wanted = f"version {reference.version}" if reference.version else f"the alias {reference.alias}"
    if facts.registry_error:
        text = facts.registry_error + " This page shows the registry as it was last read." * bool(registered)
        text += " The server misses promotions and rollbacks meanwhile." * (not facts.is_following)
        yield Item("The registry cannot be read", text, (in_mlflow,), is_fault=True)
    elif facts.is_stale:
        text = f"The server keeps trying to load {wanted}. Its log has the cause."
        action = Action("Roll back", links.form("rollback")) if follows_champion else in_mlflow
        command = f"ctrflow rollback {facts.name}" if follows_champion else None
        yield Item("A version cannot be loaded", text, (action,), command, is_fault=True)
    elif not facts.is_following and (facts.serving or not follows_champion):
        text = f"The server does not find {wanted} of {facts.name} in the registry. Its log says more."
        yield Item("The server cannot follow the registry", text, (in_mlflow,), is_fault=True)
    elif not facts.serving and not (registered and (registered.champion or registered.waiting)):
        text = "No version has passed the gate yet, so requests for scores get a 503."
        yield Item(
            "There is no model to serve",
            text,
            (Action("Start a training", links.form("train")),),
            "ctrflow run CONFIG",
        )


def _of_the_feed(registered: Registered, links: Links) -> Iterator[Item]:
    if not (feed := registered.feed):
        return
    if error := feed.status.store_error:
        text = f"{error} Posted events are refused, and the live features grow stale."
        yield Item("The store of events is down", text, is_fault=True)
    elif feed.status.age_seconds > feed.lag_seconds + FEED_GRACE_SECONDS:
        yield Item(
            "The feed of events is stale",
            f"The newest event is {length_of_time(feed.status.age_seconds)} old, and the model was "
            f"trained for a lag of {length_of_time(feed.lag_seconds)}. Check the job that writes the log "
            "files, or that posts events.",
            (Action("See how to post events", "docs#/default/post_events"),),
            is_fault=True,
        )


def _of_the_runs(facts: Facts, registered: Registered, links: Links) -> Iterator[Item]:
    runs, streak, monitor = registered.last_runs, registered.streak, registered.monitor
    trainings = [run for flow, run in runs.items() if flow in _TRAINING]
    training = max(trainings, key=lambda run: run.time, default=None)
    for flow, run in runs.items():
        is_overtaken = flow in _TRAINING and any(
            t.time > run.time and t.outcome == "promoted" for t in trainings
        )
        if run.outcome == "failed" and facts.now - run.time < FAILURE_AGE and not is_overtaken:
            actions = (
                Action("Open the run", links.run(run.link)),
                Action("Run it again", links.form(flow)),
            )
            text = f"At {moment(run.time)}: {run.reason}"
            yield Item(f"The last {flow} failed", text, actions, is_fault=True)
    if streak and streak.retrains >= STUCK_AFTER and streak.champion == registered.champion:
        report = links.run(runs["retrain"].link) if "retrain" in runs else None
        yield Item(
            "Retraining is stuck",
            f"The last {streak.retrains} retrains had changed files, and none passed the gate.",
            (
                Action("Open the last retrain", report),
                Action("Train on all files", links.form("train")),
            ),
            "ctrflow run CONFIG",
            is_fault=True,
        )
    held = registered.versions.get(training.version or 0) if training and training.is_held else None
    if training and held and held.state in ("rejected", "inconclusive"):
        yield Item(
            f"Version {held.version} is held, since its data looks wrong",
            sentence(held.gate_reason or training.reason),
            (
                Action("Open the run", links.run(training.link)),
                Action("Promote it, bypassing the gate", links.form("promote", version=held.version)),
            ),
        )
    if monitor and monitor.drift and monitor.version == registered.champion:
        yield Item(
            "The traffic has drifted",
            f"The monitor found at {moment(monitor.time)} that {monitor.drift.removesuffix('.')}.",
            (
                Action("Open its report", links.run(monitor.link)),
                Action("Retrain", links.form("retrain")),
            ),
            "ctrflow retrain CONFIG",
        )


def _of_the_candidates(name: str, registered: Registered, links: Links) -> Iterator[Item]:
    note, decided = registered.ab_test, None
    if note and note.test.is_decided and note.is_running(registered.champion, registered.challenger):
        test, decided = note.test, note.test.challenger.version
        figures, text = Action("See the figures", "#ab-test"), sentence(str(test))
        if test.outcome == "challenger won":
            waits = decided in registered.versions and registered.versions[decided].approvable
            text += f" The monitor has not promoted it, since {note.refusal}." * bool(note.refusal)
            if decided in registered.versions and registered.versions[decided].withdrawn:
                text += " This version was rolled back or withdrawn before."
            title = "Approve it" if waits else "Promote it, bypassing the gate"
            actions = figures, Action(title, links.form("promote", version=decided, if_waiting=waits))
            yield Item(
                f"Version {decided} won its A/B test", text, actions, f"ctrflow promote {name} {decided}"
            )
        elif test.outcome == "champion won":
            actions = figures, Action("Withdraw the challenger", links.form("rollback", challenger=True))
            command = f"ctrflow rollback {name} --challenger"
            text += " It keeps its users in any canary until you withdraw it."
            yield Item(f"Version {decided} lost its A/B test", text, actions, command, is_fault=True)
        else:
            yield Item("The A/B test's split is off", text, (figures,), is_fault=True)
    for version in registered.waiting:
        if (number := version.version) != decided:
            yield Item(
                f"Version {number} waits for approval",
                sentence(version.gate_reason or "it passed the gate"),
                (
                    Action("Approve it", links.form("promote", version=number, if_waiting=True)),
                    Action("See it in MLflow", links.model(number)),
                ),
                f"ctrflow promote {name} {number}",
            )
