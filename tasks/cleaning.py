"""The task that deletes what nothing needs any more."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ctrflow.data.sources.urls import is_url
from ctrflow.environment import home
from ctrflow.registry.pruning import prune_runs, prune_versions
from ctrflow.registry.versions import NoSuchModel
from ctrflow.stages import discard, using_stages
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.results import CleanResult
from ctrflow.tasks.task import stage

# The paths in the home that can be made or fetched again. Hidden names are drafts, checkpoints and scratch.
_REPLACEABLE = ("stages/*", "downloads/*", "digests/*", ".upload-*", ".joins-*", ".scores-*")
_LOGGED = re.compile(r"\d{4}-\d\d-\d\d/\d{6}-[0-9a-f]{12}\.parquet")  # a file's path within the request log


@stage
def clean_up(pipeline: Pipeline, dry_run: bool) -> CleanResult:
    """Deletes old files, versions and unfinished uploads. With `dry_run`, it only reports what would go."""
    config, versions = pipeline.written.clean, list[int]()
    freed, is_alone = delete_files(pipeline, dry_run)
    # A run may need a version that has no alias: the one that it is judging, or the one that it continues.
    with using_stages(alone=True) as is_still_alone, suppress(NoSuchModel):
        is_alone = is_alone and is_still_alone
        if is_alone:
            versions = prune_versions(pipeline.name, config.versions, config.after.seconds, dry_run)
            if not dry_run:
                prune_runs(pipeline.name, pipeline.base)
    reason = _deleted(versions, freed, dry_run)
    reason += "" if is_alone else "; stages and versions were left, since a run is using them"
    return CleanResult(
        name=pipeline.name, reason=reason, dry_run=dry_run, versions=tuple(versions), freed_bytes=freed
    )


def _deleted(versions: list[int], freed: int, dry_run: bool) -> str:
    """Words what was deleted, for the result's reason."""
    things = []
    if versions:
        things.append(f"version{'s' * (len(versions) > 1)} {', '.join(map(str, versions))}")
    if freed:
        size = f"{freed / 1e6:,.1f} MB" if freed >= 1e5 else "under 0.1 MB"
        things.append(f"{size} of stages, downloads and logged requests")
    if not things:
        return "there is nothing to delete"
    return f"{'would delete' if dry_run else 'deleted'} {', and '.join(things)}"


def delete_files(pipeline: Pipeline, dry_run: bool) -> tuple[int, bool]:
    """Deletes old stages, downloads and logged requests. This works even on a full disk.

    It returns the bytes freed, and whether no run was under way. During a run, only logged requests go.
    """
    with using_stages(alone=True) as is_alone:
        found = (path for pattern in _REPLACEABLE for path in home().glob(pattern)) if is_alone else ()
        freed = 0
        for path in [*_older(found, pipeline.written.clean.after.seconds), *_old_requests(pipeline)]:
            freed += sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
            if not dry_run:
                discard(path)
    return freed, is_alone


def _old_requests(pipeline: Pipeline) -> Iterator[Path]:
    """Yields the files of a local request log that are older than `clean.request_log`."""
    folder, kept = pipeline.written.monitor.request_log, pipeline.written.clean.request_log
    if folder and kept and not is_url(folder):
        root = pipeline.base / Path(folder).expanduser()
        logged = (file for file in root.glob("*/*") if _LOGGED.fullmatch(file.relative_to(root).as_posix()))
        yield from _older(logged, kept.seconds)


def _older(paths: Iterable[Path], seconds: float) -> Iterator[Path]:
    """Yields the paths that are older than `seconds`, except download locks, which a server may hold."""
    for path in paths:
        with suppress(FileNotFoundError):
            is_held = path.suffix == ".lock" and path.parent.name == "downloads"
            if not is_held and time.time() - path.stat().st_mtime > seconds:
                yield path
