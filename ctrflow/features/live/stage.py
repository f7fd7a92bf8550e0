"""The replay stage, which adds live features to the rows of a split."""

import shutil
from pathlib import Path

import numpy as np

from ctrflow.config.schema import Config
from ctrflow.data.dedup.trained_labels import SAME_MAIN_LABEL
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.clocks import are_real, show_time
from ctrflow.data.splitting.distribution import WITHHELD
from ctrflow.data.splitting.stage import SplitSummary, partitions, read_part
from ctrflow.data.storage.partitions import added_columns_path, list_partitions, read_partition
from ctrflow.data.types.time import may_be_digit_dates
from ctrflow.errors import InputError
from ctrflow.features.executors import open_executor
from ctrflow.features.live.definitions import LIVE, Definitions
from ctrflow.features.live.events import LONG_AGO, NEVER, milliseconds
from ctrflow.features.live.replay import Partition, Replay
from ctrflow.features.live.state.state import STATE_FILE, LiveState
from ctrflow.stages import file_digest, link, run_stage

TRAINED_STATE = "trained-state.arrow"  # the state of the training rows alone, from which a retrain goes on


def replay_log(split: Path, config: Config, start: Path | None = None) -> Path:
    """Returns the folder of `replay_with` for a config's live features, or `split` if the config has none."""
    definitions = Definitions.of(config.features, config.data)
    return replay_with(definitions, split, start, config.features.cluster) if definitions else split


def replay_with(
    definitions: Definitions, split: Path, start: Path | None = None, cluster: str | None = None
) -> Path:
    """Runs the replay stage, or reuses it, and returns its folder.

    The folder is a split too, whose rows also have the live features. Its subfolder LIVE holds the
    definitions and the state after the newest row, and TRAINED_STATE lies beside that. For a retrain, `start`
    is the TRAINED_STATE of the model that is continued. `cluster` is the address of a Dask scheduler.
    """
    data = SplitSummary.read(split)
    definitions = definitions.with_side_tables(data.side_tables)

    def build(folder: Path) -> None:
        scratch = folder / "scratch"
        _refuse_unreal_times(split, data)
        own = shutil.ignore_patterns(SplitSummary.FILE, LIVE, TRAINED_STATE)
        shutil.copytree(split, folder, ignore=own, copy_function=link, dirs_exist_ok=True)
        scratch.mkdir()
        (folder / LIVE).mkdir()
        replay = Replay(
            definitions,
            scratch,
            start=start,
            start_horizon=LiveState.stored_limits(start).horizon if start else LONG_AGO,
            unfinished_from=int(milliseconds(data.tested_until or 0)) if data.withheld_rows else NEVER,
            trained_state=folder / TRAINED_STATE,
            final_state=folder / LIVE / STATE_FILE,
        )
        with open_executor(cluster, folder) as executor:
            replay.run(_partitions(folder, data, definitions), executor)
        shutil.rmtree(scratch)
        definitions.write(folder / LIVE)
        data.model_copy(update={"columns": (*data.columns, *definitions.outputs)}).write(folder)

    return run_stage("replay", [split, definitions, start and file_digest(start)], build)


def _partitions(split: Path, data: SplitSummary, definitions: Definitions) -> list[Partition]:
    """Returns all partitions of a split. Withheld rows are events, and need no features."""
    found = {
        part: [
            Partition(path, added_columns_path(path, definitions.digest), is_training=part == "train")
            for path in partitions(split, part)
        ]
        for part in PARTS
    }
    corrections, train = data.corrected_rows, found["train"]  # corrected rows come last among the train rows
    same_main = np.load(split / SAME_MAIN_LABEL) if corrections and data.other_tasks else np.zeros(0, int)
    for number in reversed(range(len(train))):
        rows = len(read_partition(train[number].path, keys=()))
        own = same_main[same_main < corrections] + rows - corrections
        train[number] = train[number]._replace(
            corrections=min(corrections, rows), counted_clicks=own[own >= 0].tolist()
        )
        corrections -= train[number].corrections
    withheld = [Partition(path, None) for path in list_partitions(split / WITHHELD)]
    return [*train, *found["validation"], *found["test"], *withheld]


def _refuse_unreal_times(split: Path, data: SplitSummary) -> None:
    """Raises InputError if the time column only gives an order, since a lag and a window need seconds."""
    assert data.time and data.tested_until is not None
    times = (rows[0].to_numpy() for rows in read_part(split, *PARTS, keys=[data.time.key]))
    if not data.time.time_format and (not are_real(data.tested_until, None) or may_be_digit_dates(times)):
        raise InputError(
            f"features.live needs real times, and {show_time(data.tested_until)} in {data.time.name} is not "
            "clearly one. Set data.time_format to its unit (s, ms, us, ns), or to its pattern."
        )
