"""The benchmark does the work that it reports. No time is judged."""

from pathlib import Path
from unittest.mock import patch

from ctrflow.training.checkpoints.best_weights import BestWeights


def test_the_timed_validation_copies_the_weights(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import training_step
    from training_cases import CASES, Case

    model, workload, *_ = CASES["DeepFM"]
    small = workload._replace(rows=(9, 5), bags=(1, 1), samples=32)
    case = Case(model.model_copy(update={"hidden": (8,)}), small, epoch_rows=512)
    with patch.object(BestWeights, "keep", autospec=True, side_effect=BestWeights.keep) as keep:
        training_step.measure(case, tmp_path, flops=1, peers=False)
    assert keep.call_count == 2  # the first validation only compiles
