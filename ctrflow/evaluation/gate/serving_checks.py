"""The gate's checks on scoring raw records, as the server does."""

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
# Both paths run one graph on one table, so only the order of sums may differ, even if tables are quantised.
PATH_TOLERANCES = (1e-5, 1e-3)
SINGLE_REQUESTS = 8
ROUNDS, ROUNDS_BEFORE_FAILING = 5, 40
BATCH_FLOOR = 10  # times the floor of one record


class Latency(NamedTuple):
    one: float  # ms for a request of one record
    batch: float  # ms for one of SAMPLE_ROWS


def check_parity(bundle: Bundle, sample: pa.Table, config: PromotionConfig) -> Check:
    exported, allowed = bundle.manifest.parity
    path_allowed = float(np.clip(allowed, *PATH_TOLERANCES))
    if config.parity_tolerance is not None:
        allowed = path_allowed = config.parity_tolerance
    figures = {"export_difference": exported, "export_tolerance": allowed, "request_tolerance": path_allowed}
    records, expected = _records(bundle, sample), bundle.score_table(bundle.as_requests(sample))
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
    """`bundles` are the challenger, and the champion if there is one.

    Other work on the machine only ever adds time. So the models take turns, each keeps its best round, and
    a failure must outlast many more rounds.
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
    ours, *rivals = times
    figures, faults = {"latency_ms": ours.one, "batch_latency_ms": ours.batch}, []
    reason = f"one record takes {ours.one:.3g} ms and {SAMPLE_ROWS} take {ours.batch:.3g} ms"
    for theirs in rivals:
        figures |= {"champion_latency_ms": theirs.one, "champion_batch_latency_ms": theirs.batch}
        reason += f", against the champion's {theirs.one:.3g} and {theirs.batch:.3g}"
        floors = config.latency_floor_ms * np.array([1, BATCH_FLOOR])
        if (np.array(ours) > np.maximum(config.latency_ratio * np.array(theirs), floors)).any():
            faults.append(f"promotion.latency_ratio is {config.latency_ratio:g}")
    if config.max_latency_ms is not None and ours.one > config.max_latency_ms:
        faults.append(f"promotion.max_latency_ms is {config.max_latency_ms:g}")
    if faults:
        reason += f", but {' and '.join(faults)}"
    return Check(name="latency", status="failed" if faults else "passed", reason=reason, figures=figures)


def _time(bundle: Bundle, records: list[dict[str, Any]]) -> Latency:
    def milliseconds(request: list[dict[str, Any]]) -> float:
        start = time.perf_counter()
        bundle.score_rows(request)
        return 1000 * (time.perf_counter() - start)

    singles = [milliseconds([record]) for record in records[:SINGLE_REQUESTS]]
    return Latency(float(np.median(singles)), milliseconds(records))


def _records(bundle: Bundle, sample: pa.Table) -> list[dict[str, Any]]:
    return list(plain_rows(sample, bundle.signature.inputs).to_pylist())
