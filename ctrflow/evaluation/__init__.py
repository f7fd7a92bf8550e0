"""Judging a model: its metrics, plots, the promotion gate and drift. This private package needs no torch."""
