"""The Prefect tasks, their results, and what they log to MLflow. This package is private.

Tasks are thin: they call a stage, and pass on paths and small records, never data frames.
"""
