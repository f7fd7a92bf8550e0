"""Moving a model's aliases by a person's decision. It needs no Prefect, so it works when that is down."""

from ctrflow.config.operations import Notice
from ctrflow.errors import InputError
from ctrflow.records import Record
from ctrflow.registry.versions import CHALLENGER, open_model


class Move(Record):
    version: int
    reason: str
    notice: Notice | None  # if the champion has changed


def promote_by_hand(name: str, version: int | None, as_challenger: bool) -> Move:
    """Without a version, it approves the one that is waiting."""
    with open_model(name) as model:
        if version is None:
            version = model.alias(CHALLENGER)
            if as_challenger or not (version and model.version(version).approvable):
                raise InputError(
                    f"No version of {name} has passed the gate and waits for approval, so name one. "
                    f"See: ctrflow status {name}"
                )
            if withdrawn := model.withdrawn_with_weights_of(version):
                raise InputError(
                    f"Version {version} continues version {withdrawn}, which has been withdrawn since. "
                    f"To promote it all the same: ctrflow promote {name} {version}"
                )
        moves = not as_challenger and (before := model.alias()) != version
        is_forced = moves and not model.version(version).approvable
        (model.make_challenger if as_challenger else model.promote)(version)
    reason = f"version {version} is the {'challenger' if as_challenger else 'champion'} of {name}"
    if is_forced:
        reason += ", past the gate"
        if before:
            reason += f"; version {before} is withdrawn, and a rollback restores it"
    return Move(version=version, reason=reason, notice="promotion" if moves else None)


def roll_back_by_hand(name: str, challenger: bool) -> Move:
    with open_model(name) as model:
        if not challenger:
            reason = f"version {(restored := model.rollback())} is the champion of {name} again"
            return Move(version=restored, reason=reason, notice="rollback")
        if not (version := model.alias(CHALLENGER)):
            raise InputError(f"{name} has no challenger to withdraw. See: ctrflow status {name}")
        model.withdraw_challenger(version, "withdrawn by hand as the challenger")
        return Move(
            version=version, reason=f"version {version} is no longer the challenger of {name}", notice=None
        )
