"""The gate's checks of parity and latency, which score raw records as the server does."""

import time
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.promotion import PromotionConfig
from ctrflow.data.values.raw_rows import plain_rows
from ctrflow.errors import CtrflowError
from ctrflow.evaluation.gate.verdict import Check

SAMPLE_ROWS = 256
# The range of the tolerance between requests and batches. Both run the same graph on the same tables, so only
# the order of sums may differ, even if the tables are quantised.
PATH_TOLERANCES = (1e-5, 1e-3)
SINGLE_REQUESTS = 8  # how many requests of one record are timed in a round
ROUNDS, ROUNDS_BEFORE_FAILING = 5, 40
BATCH_FLOOR = 10  # a batch's latency floor is this many times promotion.latency_floor_ms


class Latency(NamedTuple):
    """How long a model takes to score raw records, in milliseconds."""

    one: float  # for a request of one record
    batch: float  # for a request of SAMPLE_ROWS records


def check_parity(bundle: Bundle, sample: pa.Table, config: PromotionConfig) -> Check:
    """Checks that the bundle scored as torch did at export, and scores requests as it scores a table.

    `sample` holds checked test rows. They are scored on the CPU as a table, as single requests and as one
    request.
    """
    exported, allowed = bundle.manifest.parity
    path_allowed = float(np.clip(allowed, *PATH_TOLERANCES))
    if config.parity_tolerance is not None:
        allowed = path_allowed = config.parity_tolerance
    figures = {"export_difference": exported, "export_tolerance": allowed, "request_tolerance": path_allowed}
    records, expected = _records(bundle, sample), bundle.score_table(_as_sent(bundle, sample))
    try:
        singly = np.concatenate([bundle.score_rows([record]) for record in records])
        found = float(np.abs(np.stack([singly, bundle.score_rows(records)]) - expected).max())
    except CtrflowError as error:
        reason = f"test rows cannot be scored as requests: {str(error).rstrip('.')}"
        return Check(name="parity", status="failed", reason=reason, figures=figures)
    return Check(
        name="parity",
        status="passed" if exported <= allowed and found <= path_allowed else "failed",
        reason=(
            f"with {bundle.manifest.table_type} tables, scores differ from torch's by {exported:.1e} "
            f"({allowed:.1e} allowed), and between requests and batches by {found:.1e} "
            f"({path_allowed:.1e} allowed)"
        ),
        figures={**figures, "request_difference": found},
    )


def check_latency(bundles: Sequence[Bundle], sample: pa.Table, config: PromotionConfig) -> Check:
    """Times the bundles on the checked rows in `sample`, and checks the challenger's latency.

    `bundles` has the challenger, and then the champion if there is one. Other work on the machine only ever
    adds time. So the models take turns, each keeps its best round, and a failure must last for many more
    rounds.
    """
    requests = [list(islice(cycle(_records(bundle, sample)), SAMPLE_ROWS)) for bundle in bundles]
    best = np.full((len(bundles), 2), np.inf)
    for done in range(1, ROUNDS_BEFORE_FAILING + 1):
        best = np.minimum(best, [_time(*pair) for pair in zip(bundles, requests, strict=True)])
        check = compare_latency([Latency(*times) for times in best], config)
        if done >= ROUNDS and check.status == "passed":
            break
    return check


def compare_latency(times: Sequence[Latency], config: PromotionConfig) -> Check:
    """Applies the latency limits. `times` has the challenger's, and then the champion's if there is one."""
    challenger, *champions = times
    figures, faults = {"latency_ms": challenger.one, "batch_latency_ms": challenger.batch}, []
    reason = f"one record takes {challenger.one:.3g} ms and {SAMPLE_ROWS} take {challenger.batch:.3g} ms"
    for champion in champions:
        figures |= {"champion_latency_ms": champion.one, "champion_batch_latency_ms": champion.batch}
        reason += f", against the champion's {champion.one:.3g} and {champion.batch:.3g}"
        floors = config.latency_floor_ms * np.array([1, BATCH_FLOOR])
        if (np.array(challenger) > np.maximum(config.latency_ratio * np.array(champion), floors)).any():
            faults.append(f"promotion.latency_ratio is {config.latency_ratio:g}")
    if config.max_latency_ms is not None and challenger.one > config.max_latency_ms:
        faults.append(f"promotion.max_latency_ms is {config.max_latency_ms:g}")
    if faults:
        reason += f", but {' and '.join(faults)}"
    return Check(name="latency", status="failed" if faults else "passed", reason=reason, figures=figures)


def _time(bundle: Bundle, records: list[dict[str, Any]]) -> Latency:
    """Times one round: the median of a few requests of one record, and one request of all the records."""

    def milliseconds(request: list[dict[str, Any]]) -> float:
        start = time.perf_counter()
        bundle.score_rows(request)
        return 1000 * (time.perf_counter() - start)

    singles = [milliseconds([record]) for record in records[:SINGLE_REQUESTS]]
    return Latency(float(np.median(singles)), milliseconds(records))


def _records(bundle: Bundle, sample: pa.Table) -> list[dict[str, Any]]:
    """Returns checked rows as the raw records that a client would send."""
    columns = [*bundle.signature.inputs, *filter(None, [bundle.signature.time])]
    return list(plain_rows(_as_sent(bundle, sample), columns).to_pylist())


def _as_sent(bundle: Bundle, sample: pa.Table) -> pa.Table:
    """Returns checked rows without their replayed features, so that the bundle's own state supplies those."""
    replayed = {column.key for column in bundle.features.columns if column.live}
    return bundle.as_requests(sample.select([key for key in sample.column_names if key not in replayed]))
