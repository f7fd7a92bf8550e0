"""What makes a function a task. Stages keep their own results, so Prefect caches and stores none."""

from prefect import task
from prefect.cache_policies import NO_CACHE

stage = task(cache_policy=NO_CACHE, persist_result=False)
