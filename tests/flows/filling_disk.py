"""Runs each step that writes to a mapped file on a disk with ever more free pages, until the step succeeds.

python filling_disk.py FOLDER SMALL_DISK prints how often each step failed for lack of space.
"""

import errno
import itertools
import json
import mmap
import os
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.config.data import DataConfig
from ctrflow.data.dedup.compared_files import CurrentFile
from ctrflow.data.dedup.duplicates import find_duplicates
from ctrflow.data.dedup.identity import Identity
from ctrflow.data.incremental.ingest_log import write_ingest_log
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, partitions, read_part, split_data
from ctrflow.data.values.columns import Column
from ctrflow.workers import Workers

ROWS = 20_000


def failures_before_success(step, disk):
    (filler := disk / "filler").write_bytes(b"")
    size = shutil.disk_usage(disk).free
    with filler.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, size)
    for pages in itertools.count():
        os.truncate(filler, size - pages * mmap.PAGESIZE)
        (folder := disk / "output").mkdir()
        try:
            step(folder)
            return pages
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        finally:
            shutil.rmtree(folder)


def main(folder, disk):
    log = pa.table({"item": range(ROWS), "clicked": [number % 3 == 0 for number in range(ROWS)]})
    pq.write_table(log, folder / "log.parquet")
    item = Column(name="item", role="categorical")
    split = split_data(Source.open(DataConfig(path="log.parquet", label="clicked"), folder), [item])
    data, identity = SplitSummary.read(split), Identity(columns=(item,), time=None)

    def deduplicate(scratch):
        copies = [CurrentFile("same bytes", place, data.rows["train"], None) for place in ("a", "b")]
        paths = 2 * partitions(split, "train")
        find_duplicates(
            paths, copies, identity, identity, data.label, None, Workers(), scratch, can_lose_clicks=True
        )

    def hand_over(output):
        write_ingest_log(output, split, read_part(split, "train"), [data.label], ["log.parquet"], None)

    print(
        json.dumps({step.__name__: failures_before_success(step, disk) for step in (deduplicate, hand_over)})
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
