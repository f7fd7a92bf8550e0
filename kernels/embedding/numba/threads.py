"""Sharing a step's tasks among as many threads as torch uses."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

THREAD_LOOKUPS = 8192  # fewer lookups take less time than waking a thread for them


def thread_count(lookups: int) -> int:
    """The threads for a batch of this many lookups."""
    return min(torch.get_num_threads(), lookups // THREAD_LOOKUPS + 1)


def run_tasks(work: Callable[[Task], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    """Call `work` for every task, and return the results in any order.

    Each thread, the caller's among them, takes the next task when it is free. So put the largest first.
    """
    waiting = iter(tasks)

    def take_tasks() -> list[Result]:
        return [work(task) for task in waiting]

    helpers = [_pool(os.getpid()).submit(take_tasks) for _ in range(threads - 1)]
    try:
        results = take_tasks()
    finally:  # the helpers use the caller's tensors, so they must end first, also after Ctrl-C
        theirs = [helper.result() for helper in helpers if not helper.cancel()]
    return results + [result for some in theirs for result in some]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """The pool of this process. A forked child needs its own, since it inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), "ctrflow-tables")
