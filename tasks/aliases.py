"""Promoting and rolling back by hand. This module needs no Prefect, so it works while Prefect is down."""

from ctrflow.config.operations import Notice
from ctrflow.errors import InputError
from ctrflow.records import Record
from ctrflow.registry.versions import CHALLENGER, RegisteredModel, open_model


class AliasMove(Record):
    """A change of a model's champion or challenger that a person made."""

    version: int  # the version that got the alias, or the challenger that was withdrawn
    reason: str
    notice: Notice | None  # the event to announce, or None if the champion is unchanged


def promote_by_hand(
    name: str, version: int | None, as_challenger: bool, if_waiting: bool = False
) -> AliasMove:
    """Makes a version the champion, or the challenger. Without a version, it approves the one that waits."""
    with open_model(name) as model:
        if version is None:
            if as_challenger:
                raise InputError(f"Name the version that is to be the challenger. See: ctrflow status {name}")
            version = _waiting(model)
        moves = not as_challenger and (before := model.alias()) != version
        is_forced = moves and not model.version(version).approvable
        if as_challenger:
            model.make_challenger(version)
        else:
            model.promote(version, if_waiting)
    reason = f"version {version} is the {'challenger' if as_challenger else 'champion'} of {name}"
    if is_forced:
        reason += ", bypassing the gate"
        if before:
            reason += f"; version {before} is withdrawn, and a rollback restores it"
    return AliasMove(version=version, reason=reason, notice="promotion" if moves else None)


def _waiting(model: RegisteredModel) -> int:
    """Returns the version that waits for approval, or raises an InputError that says why none can be
    approved.
    """
    name = model.name
    newest = max(model.approvable(), default=None)  # a version that passed during a rollout has no alias
    if not (version := model.alias(CHALLENGER) or newest):
        raise InputError(f"No version of {name} waits for approval, so name one. See: ctrflow status {name}")
    if not model.version(version).approvable:
        other = f"Version {newest} waits for approval: ctrflow promote {name} {newest}. " if newest else ""
        raise InputError(
            f"Version {version} is the challenger of {name}, but not by the gate's verdict, so it cannot be "
            f"approved. {other}To promote version {version}, bypassing the gate: "
            f"ctrflow promote {name} {version}"
        )
    if cause := model.why_barred(version):
        raise InputError(
            f"{cause.capitalize()}. To promote it all the same: ctrflow promote {name} {version}"
        )
    return version


def roll_back_by_hand(name: str, challenger: bool) -> AliasMove:
    """Restores the previous champion, or with `challenger`, withdraws the challenger."""
    with open_model(name) as model:
        if not challenger:
            restored = model.rollback()
            reason = f"version {restored} is the champion of {name} again"
            return AliasMove(version=restored, reason=reason, notice="rollback")
        if not (version := model.alias(CHALLENGER)):
            raise InputError(f"{name} has no challenger to withdraw. See: ctrflow status {name}")
        model.withdraw_challenger(version, "withdrawn by hand as the challenger")
        return AliasMove(
            version=version, reason=f"version {version} is no longer the challenger of {name}", notice=None
        )
