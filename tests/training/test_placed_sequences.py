"""Models that attend over sequences, with sharded and host tables against tables on one device."""

import pytest

from tests.training.placed import SEQUENCES, assert_same_weights, twenty_steps, write_placed_shards
from tests.training.test_host_tables import TINY
from tests.training.test_sharded import MIXED, PROCESS_COUNTS, REPLICATED, SPLIT, WHOLE
from tests.training.workers import job_in, run_alone, run_together

# The history "seen" reads the table of "item", and "searches" has a table of its own.
CASES = {
    "split": {"sharding": SPLIT | dict.fromkeys(SEQUENCES, "split")},
    "whole": {"sharding": WHOLE | dict.fromkeys(SEQUENCES, "whole"), "embedding_weight_decay": 0.1},
    "replicated": {"sharding": REPLICATED | dict.fromkeys(SEQUENCES, "replicated")},
    "mixed and clipped": {"sharding": MIXED | {"searches": "replicated"}, "clip_norm": 0.05},
    "one process has only a sequence": {
        "sharding": REPLICATED | {"searches": "whole"},
        "model": {"type": "ple"},
    },
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_placed_shards(
        tmp_path_factory.mktemp("shards"), tables=(1499, 2203, 3, 601, 905), with_sequences=True
    )


@pytest.mark.parametrize("processes", PROCESS_COUNTS[:2])
def test_several_processes_give_the_weights_of_one(shards, tmp_path, processes):
    sharded = {"placement": "sharded", "processes": processes}
    jobs = {
        name: job_in(tmp_path / name, shards, *twenty_steps(**case | sharded)) for name, case in CASES.items()
    }
    run_together(list(jobs.values()), tmp_path)
    for name, case in CASES.items():
        assert_same_weights(
            jobs[name].folder, run_alone(job_in(tmp_path / name / "1", shards, *twenty_steps(**case)))
        )


@pytest.mark.parametrize("kind", ["din", pytest.param("dcn_v2", marks=pytest.mark.slow)])
def test_host_tables_give_the_weights_of_the_device(shards, tmp_path, kind, on_triton):
    case = {"model": {"type": kind}, "max_steps": 8}
    job = job_in(tmp_path / "host", shards, *twenty_steps(**case | TINY))
    assert_same_weights(run_alone(job), run_alone(job_in(tmp_path / "device", shards, *twenty_steps(**case))))
    assert {table.name for table in job.plan.tables if table.place == "host"} >= {"searches"}
