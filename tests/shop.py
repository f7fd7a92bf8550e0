"""The simulated shop of the manual's examples."""

import runpy

import polars as pl

from tests.manual import ROOT

simulate_day = runpy.run_path(str(ROOT / "examples/click_log.py"))["simulate_day"]


def shop_log(*days, requests=400):
    """A Polars frame. A request shows five ads."""
    return pl.concat(simulate_day(day, requests) for day in days)
