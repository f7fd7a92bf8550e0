"""The decorator that makes a function a Prefect task."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from ctrflow.tasks.progress_artifacts import sending_progress

P = ParamSpec("P")
R = TypeVar("R")


def stage(function: Callable[P, R]) -> Task[P, R]:
    """Makes `function` a task whose progress shows in Prefect.

    Stages keep their results in their own folders, so Prefect neither caches nor stores any result.
    """
    return task(cache_policy=NO_CACHE, persist_result=False)(sending_progress()(function))
