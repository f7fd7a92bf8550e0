"""The simulation of retrains with faults still runs the product, and the manual has its figures."""

import json
import subprocess
import sys

import pytest

from tests.manual import PAGES, ROOT


def simulation(*arguments):
    command = [sys.executable, ROOT / "benchmarks/retraining_faults.py", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout)


@pytest.mark.slow
def test_a_few_days_with_a_fault_promote_no_worse_model(tmp_path):
    found = simulation("run", tmp_path / "results.jsonl", "--seeds", "0", "--days", "9")
    assert (found["repairs"], found["repairs over 2% behind"], found["promotions over 2% worse"]) == (
        1,
        {},
        0,
    )
    assert found["fault-free promotions"] > 3


@pytest.mark.parametrize("file", ["retraining-faults.jsonl", "retraining-faults-0.1.0.jsonl"])
def test_the_manual_has_the_measured_figures(file):
    found, page = (
        simulation("report", ROOT / "benchmarks/results" / file),
        PAGES["benchmarks/reliability"].read_text(),
    )
    assert f"{found['promotions over 2% worse']} of {found['promotions']:,}" in page
    assert f"{sum(found['repairs over 2% behind'].values())} of {found['repairs']}" in page
    assert f"| {found['fault-free promotions']} |" in page.replace("*", "")
