"""Made-up traffic and notes of a model, for the status page's tests and its picture."""

import math
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import numpy as np

from ctrflow.evaluation.ab_test.comparison import UserSums, compare_arms
from ctrflow.evaluation.ab_test.result import AbTest
from ctrflow.registry.notes import LastRun
from ctrflow.serving.observability.traffic import OK, Answer, Counts, latency_bin
from ctrflow.serving.observability.traffic_history import DAY, HOUR, TrafficHistory
from ctrflow.serving.status.monitor_notes import AbTestNote, AucPoint, LiveAuc

RUN = "http://127.0.0.1:4200/v2/runs/flow-run/1"


def ab_test(champion, challenger, lift=1.15, users=2000, labelled=1, **changes):
    """The result of a canary of 10%, whose challenger has `lift` times the champion's click rate."""
    rng, arms = np.random.default_rng(0), []
    for count, rate in ((18_000, 0.05), (users, 0.05 * lift)):
        rows = rng.poisson(30, count) + 1
        arms.append(UserSums(rows, rng.binomial(rows, rate), rng.gamma(rows, 0.2)))
    now = datetime.now(UTC)
    fields = {
        **compare_arms(*arms, 10, "click_rate")._asdict(),
        "metric": "click_rate",
        "champion": arms[0].summary(champion, arms[0].rows.sum()),
        "challenger": arms[1].summary(challenger, round(arms[1].rows.sum() / labelled)),
        "percent": 10,
        "unit": "users",
        "start": now - timedelta(days=8),
        "end": now,
        "days": 9,
        "fallback_rows": 0,
        "last_fallback": None,
    }
    return AbTest(**fields | changes)


def note_ab_test(model, test):
    AbTestNote(time=datetime.now(UTC), test=test).write(model)


def note_run(model, flow, outcome, reason="it went so", age=timedelta(0), link=RUN, **fields):
    run = LastRun(time=datetime.now(UTC) - age, outcome=outcome, reason=reason, link=link, **fields)
    run.write(model, flow)


def add_traffic(model, hours=30):
    """Adds a daily rhythm of requests with one spell of overload, and an AUC for each hour."""
    rng, history, now, aucs = np.random.default_rng(0), TrafficHistory("ads"), time.time(), LiveAuc()
    for when in np.arange(now - hours * HOUR, now - HOUR / 4, HOUR / 4).tolist():
        load = 1 + 0.6 * math.sin(2 * math.pi * when / DAY) + rng.normal(0, 0.05)
        is_overloaded, answered = 7.1 < (now - when) / HOUR < 7.9, int(90_000 * load)
        answers = {Answer(OK): answered, Answer(503): 9000 * is_overloaded, Answer(400): int(rng.poisson(40))}
        seconds = rng.lognormal(-7 + 0.3 * load + is_overloaded, 0.6, 500)
        counts = Counts(+Counter(answers), Counter(map(latency_bin, seconds)))
        for version, share, mean in ((model.alias(), 0.9, 0.05), (model.alias("challenger"), 0.1, 0.058)):
            counts.add_scores(str(version), rows := int(share * answered), rows * rng.normal(mean, 0.001))
        history.add(counts, when)
        point = AucPoint(int(when), model.alias(), round(rng.normal(0.695, 0.002), 4))
        aucs = aucs.with_point(point, 0.7, "")
    aucs.write(model)
