"""Trying models out without Prefect or the registry: `ctrflow.fit` and `ctrflow.compare`. Private."""
