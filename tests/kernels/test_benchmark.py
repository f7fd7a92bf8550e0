"""The benchmark runs, and counts what it says. Nothing here is timed."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def test_the_floor_counts_each_distinct_row_of_each_table():
    from embedding_workloads import Batch, Workload

    batch = Batch(torch.tensor([4, 4, 4, 1], dtype=torch.int32), torch.arange(5), None)
    rows, ids, out = 1 * 8 * 4 + 2 * 4 * 4, 4 * 4, 2 * 12 * 4
    assert (
        Workload((9, 9), (8, 4), 2, (1,)).least_bytes(batch, torch.empty(2, 12)) == 3 * rows + ids + 2 * out
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="the dev extra has FBGEMM for CPUs only")
def test_the_results_reach_the_chart(tmp_path, monkeypatch, capsys):
    pytest.importorskip("fbgemm_gpu", reason="needs FBGEMM")
    import embedding_step
    from embedding_workloads import STANDARD, Workload

    results, chart = str(tmp_path / "results.json"), tmp_path / "chart.png"
    monkeypatch.setitem(STANDARD, "narrow", Workload((50, 3), (8,), 16, (1, 4)))
    monkeypatch.setattr(embedding_step, "microseconds", lambda calls, **_: len([call() for call in calls]))
    monkeypatch.setattr(embedding_step, "bytes_per_microsecond", lambda: 1000)
    monkeypatch.setattr(sys, "argv", ["step", "--only", "narrow", "--json", results])
    embedding_step.main()
    assert "Geometric mean over 1 standard workloads: 1.00x" in capsys.readouterr().out
    assert json.loads(Path(results).read_text())["workloads"]["narrow"]["pytorch"] == embedding_step.BATCHES
    monkeypatch.setattr(sys, "argv", ["chart", results, str(chart)])
    runpy.run_path(str(BENCHMARKS / "embedding_chart.py"), run_name="__main__")
    assert chart.read_bytes().startswith(b"\x89PNG")
