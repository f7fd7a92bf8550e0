"""Prefect flows, and running them with or without a Prefect server. Private."""
