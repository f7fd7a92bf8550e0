"""The decision, on scores whose truth is known."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.special import expit
from sklearn.metrics import log_loss

from ctrflow.config.promotion import PromotionConfig
from ctrflow.evaluation.gate.evidence import Evidence, ScoredRows, SliceSums
from ctrflow.evaluation.gate.quality_checks import check_quality
from ctrflow.evaluation.gate.verdict import conclude
from ctrflow.evaluation.metrics.resampling import BLOCKS

ROOT = Path(__file__).parents[2]


def world(rows, centre=-1.0, spread=1.0, seed=0):
    """True logits, labels, and two independent errors."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(centre, spread, rows)
    return logits, (rng.random(rows) < expit(logits)).astype(np.int8), *rng.normal(size=(2, rows))


def scored(labels, ours, theirs, users=None):
    units = np.arange(len(labels)) if users is None else users
    champion = None if theirs is None else expit(theirs)
    return ScoredRows(labels, np.ones(len(labels)), expit(ours), champion, units % BLOCKS)


def decide(labels, ours, theirs=None, users=None, groups=None, decay=0.0, **promotion):
    names = [] if groups is None else np.unique(groups)
    sliced = [SliceSums("city", list(map(str, names)))] if len(names) else []
    evidence = Evidence(labels.mean(), users is not None, sliced)
    evidence.add(scored(labels, ours, theirs, users), [groups == names[:, None] for _ in sliced])
    config = PromotionConfig(**promotion)
    return conclude(check_quality(evidence, config, decay), config.approval)


def having(status, verdict):
    return [check.name for check in verdict.checks if check.status == status]


def test_better_is_promoted_and_worse_rejected():
    logits, labels, error, _ = world(2000)
    better = decide(labels, logits, logits + error / 2)
    expected = log_loss(labels, expit(logits)) - log_loss(labels, expit(logits + error / 2))
    assert (better.outcome, better.figures["difference"]) == ("promoted", pytest.approx(expected))
    assert decide(labels, logits, logits + error / 2, approval="manual").outcome == "waiting"
    worse = decide(labels, logits + error / 2, logits, approval="manual")
    assert (worse.outcome, having("failed", worse)) == ("rejected", ["log loss"])


def test_identical_scores_pass_even_if_they_are_poor():
    _, labels, error, _ = world(200)
    assert decide(labels, error, error + 1e-7, margin=0, decay=1).outcome == "promoted"


def test_doubt_keeps_the_champion_and_the_rows_asked_for_settle_it():
    def verdict(rows, seed):
        logits, labels, ours, theirs = world(rows, seed=seed)
        return decide(labels, logits + ours / 5, logits + theirs / 5)

    unsure = [found for seed in range(12) if (found := verdict(300, seed)).outcome == "inconclusive"]
    assert len(unsure) >= 6
    needed = [int(found.figures["rows_needed"]) for found in unsure]
    assert f"about {needed[0]:,} test rows are needed" in unsure[0].reason
    assert 300 < min(needed) <= max(needed) < 100_000
    assert sum(verdict(int(np.median(needed)), seed).passed for seed in range(20)) >= 13


@pytest.mark.parametrize(
    ("rows", "clicks", "users", "words", "needed"),
    [(20, 10, 20, "20 rows", 50), (100, 1, 50, "1 clicks", 500), (100, 50, 2, "2 users", 500)],
)
def test_too_few_rows_clicks_or_users_are_inconclusive(rows, clicks, users, words, needed):
    labels = (np.arange(rows) < clicks).astype(np.int8)
    found = decide(labels, 4.0 * labels - 2, np.zeros(rows), np.arange(rows) % users)
    assert (found.outcome, found.figures["rows_needed"]) == ("inconclusive", needed)
    assert words in found.reason


def test_rows_that_are_alike_within_users_count_as_their_users():
    logits, labels, ours, theirs = world(200)
    few, users = (labels, logits + ours / 3, logits + theirs / 3), np.arange(200).repeat(25)
    copies = [values[users] for values in few]

    def width(verdict):
        return verdict.figures["upper_bound"] - verdict.figures["lower_bound"]

    assert width(decide(*copies, users)) == pytest.approx(width(decide(*few)))
    assert width(decide(*copies)) < width(decide(*few)) / 3


def test_batches_do_not_change_the_bounds():
    logits, labels, error, _ = world(3000)
    rows, pieces = scored(labels, logits, logits + error), Evidence(0.3)
    for start in range(0, 3000, 700):
        pieces.add(ScoredRows(*(values[start : start + 700] for values in rows)))
    assert dict(pieces.difference) == pytest.approx(dict(Evidence(0.3).add(rows).difference))


def test_the_default_margin_follows_the_click_rate():
    logits, labels, error, _ = world(200_000, centre=-7)
    found = decide(labels, logits + error / 2, logits)
    assert found.outcome == "rejected"
    assert found.figures["upper_bound"] < 0.002  # which would pass for a rounding error at common click rates


def test_small_losses_share_one_margin():
    logits, labels, error, _ = world(100_000)
    decay, verdicts = 0.0, []
    for _ in range(10):
        verdicts.append(found := decide(labels, logits + error / 10, logits, decay=decay))
        decay = found.decay if found.passed else decay
    assert (verdicts[0].outcome, having("failed", verdicts[-1])) == ("promoted", ["decay"])
    assert 0 < decay < found.figures["margin"]
    recovered = decide(labels, logits, logits + error / 2, decay=decay)
    assert (recovered.outcome, recovered.decay) == ("promoted", 0)


def test_a_first_model_needs_a_signal_that_is_neither_faint_nor_luck():
    logits, labels, *_ = world(100_000, spread=0.07)
    faint = decide(labels, logits)
    assert (faint.outcome, round(faint.figures["auc"], 2)) == ("rejected", 0.52)
    assert decide(labels, logits, min_auc=0.51).outcome == "promoted"
    logits, labels, *_ = world(300, spread=0.8)
    assert decide(labels, logits).outcome == "promoted"
    logits, labels, *_ = world(80, spread=0.4, seed=1)
    lucky = decide(labels, logits)
    assert (lucky.outcome, "could be luck" in lucky.reason) == ("inconclusive", True)


def test_on_broken_labels_a_model_that_learnt_nothing_does_not_win():
    logits, labels, error, _ = world(5000)
    found = decide(labels[::-1], error / 100 - 0.85, logits)
    assert ("log loss" in having("passed", found), having("failed", found)) == (True, ["signal"])


def test_a_better_ranker_with_inflated_scores_is_rejected():
    logits, labels, *_ = world(10_000)
    found = decide(labels, logits + 0.4, logits / 4 - 0.6)
    assert ("log loss" in having("passed", found), having("failed", found)) == (True, ["calibration"])
    ratio = expit(logits + 0.4).mean() / labels.mean()
    assert found.figures["predicted_over_observed"] == pytest.approx(ratio)


def test_a_change_in_the_click_rate_does_not_keep_the_worse_model():
    logits, labels, error, _ = world(10_000, centre=-2)
    found = decide(labels, logits + 1.5, logits + 1.5 + error / 2, max_click_rate_change=5)
    assert found.figures["challenger_logloss"] > found.figures["constant_logloss"]
    assert found.outcome == "promoted"


def test_a_slice_that_got_worse_rejects_a_model_that_is_better_on_the_whole():
    logits, labels, error, _ = world(20_000)
    groups = np.arange(20_000) % 21
    groups[:5] = 99
    found = decide(labels, logits + 1.5 * (groups == 7), logits + error / 2, groups=groups)
    assert ("log loss" in having("passed", found), having("failed", found)) == (True, ["slices"])
    assert 'where "city" is 7' in found.reason
    pieces = next(check.slices for check in found.checks if check.name == "slices")
    assert {p.label: p.status for p in pieces if p.status != "passed"} == {"7": "failed", "99": "skipped"}


def test_many_slices_do_not_add_up_to_a_false_alarm():
    alarms = singly = 0
    for seed in range(10):
        logits, labels, ours, theirs = world(10_000, seed=seed)
        found = decide(
            labels, logits + ours / 3, logits + theirs / 3, groups=np.arange(10_000) % 100, slice_margin=0
        )
        pieces = next(check.slices for check in found.checks if check.name == "slices")
        alarms += "slices" in having("failed", found)
        rises = np.array([piece.difference for piece in pieces])
        singly += (rises > 1.645 * rises.std()).any()
    assert (alarms <= 1, singly) == (True, 10)


@pytest.mark.parametrize("margin", ["-1%", "much", "inf", None])
def test_a_margin_is_a_share_or_a_log_loss(margin):
    with pytest.raises(ValidationError, match="give a share of the champion's log loss"):
        PromotionConfig(margin=margin)


def test_the_simulated_challenger_is_as_much_worse_as_is_claimed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    simulation = importlib.import_module("gate_simulation")
    (evidence,) = simulation.World(1_000_000, worse=0.01).trials(1)
    assert evidence.difference.estimate / evidence.champion_loss == pytest.approx(0.01, abs=0.001)
    assert simulation.decide(evidence).outcome == "rejected"


def test_the_documented_rates_are_those_measured_with_todays_defaults():
    result = json.loads((ROOT / "benchmarks/results/gate.json").read_text())
    assert result["defaults"] == PromotionConfig().model_dump(
        mode="json", exclude={"group_margin"}
    )  # it has no groups
    measured = {
        f"| {' | '.join(row)} |"
        for table in result.values()
        if isinstance(table, dict)
        for row in table.get("rows", ())
    }
    page = (ROOT / "docs/benchmarks/reliability.md").read_text()
    section = page.partition("\n## The gate\n")[2].partition("\n## ")[0]
    documented = set(re.findall(r"^\|.*\.\d+% \|$", section, re.MULTILINE))
    assert documented
    assert documented <= measured
