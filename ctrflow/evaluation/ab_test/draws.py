"""The request log's columns that say how a canary drew each request. See docs/reference/routes.md."""

from typing import NamedTuple

import pyarrow as pa

from ctrflow.evaluation.ab_test.result import Role


class Draw(NamedTuple):
    """How a canary assigned one request. Each field is a column of the log, after `PREFIX`."""

    arm: Role  # stays "challenger" if the champion then has to answer
    key: int | None  # a hash of the routing key, or None if the request's id stood in for it
    champion: int  # the two versions
    challenger: int
    percent: float


PREFIX = "ctrflow_canary_"
ARM, KEY, CHAMPION, CHALLENGER, PERCENT = (PREFIX + field for field in Draw._fields)
TYPES = {
    ARM: pa.string(),
    KEY: pa.int64(),
    CHAMPION: pa.int32(),
    CHALLENGER: pa.int32(),
    PERCENT: pa.float64(),
}
