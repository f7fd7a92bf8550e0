"""The decorator that makes a function a Prefect task.

Stages keep their results in their own folders, so Prefect neither caches nor stores any result.
"""

from prefect import task
from prefect.cache_policies import NO_CACHE

stage = task(cache_policy=NO_CACHE, persist_result=False)
