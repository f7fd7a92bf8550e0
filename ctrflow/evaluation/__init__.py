"""Metrics, plots and the gate. Nothing here needs torch. Private."""
