"""`ctrflow up`: Prefect, MLflow, a worker and the model servers on one machine. This package is private.

`services` says how each of these services is started, `processes` keeps one running, and `up` is the loop.
"""
