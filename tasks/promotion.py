"""Where the gate meets the registry."""

from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.data.split import Source
from ctrflow.evaluation.gate import Verdict, judge
from ctrflow.registry.versions import open_model


def promote_if_better(config: Config, version: int, source: Source, split: Path) -> Verdict:
    """Judge the registered copies, under the lock, so the champion that is beaten is the one replaced."""
    with open_model(config.name) as model, model.lock():
        champion = model.alias()
        if champion == version:
            return Verdict(promote=False, reason=f"version {version} is already the champion")
        if model.has_withdrawn_weights(version):
            undo = f"only `ctrflow promote {config.name} {version}` brings them back"
            return Verdict(
                promote=False, reason=f"these weights were rolled back or replaced by hand; {undo}"
            )
        rival = model.bundle(champion) if champion else None
        verdict = judge(model.bundle(version), rival, source, split, config.promotion)
        model.note(version, verdict.reason, verdict.figures)
        if verdict.promote:
            model.crown(version)  # last, so that a run which fails has moved nothing
        return verdict
