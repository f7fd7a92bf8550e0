"""Several labels, from the config to the gate and the monitor."""

import sys

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import logit
from sklearn.metrics import log_loss, roc_auc_score

import ctrflow
from ctrflow import InputError
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.operations import MonitorConfig
from ctrflow.config.schema import Config, EvaluationConfig, PromotionConfig
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage import partitions
from ctrflow.data.values.columns import run_columns
from ctrflow.errors import TooFewRows
from ctrflow.evaluation.drift.baseline import Baseline, ScoredTable, measure_auc, read_signals
from ctrflow.evaluation.drift.detection import find_drift
from ctrflow.evaluation.gate.judge import History, judge
from ctrflow.evaluation.stage import Evaluation, evaluate_bundle
from ctrflow.features.state import STATE, FittedFeatures
from tests.bundle.test_gpu import on_device
from tests.features.live.test_state import features
from tests.synthetic import WITHOUT_SEQUENCES, hand_over
from tests.videos import LABELS, OUTPUTS, SETTINGS, build_videos, configured, replaced, video_log

LOG, FRESH = video_log(), video_log(8000, seed=9)


def known(rows, label, scores):
    """The rows that have the label, as sklearn takes them."""
    has_label = rows[label].is_valid().to_numpy()
    return rows[label].drop_null().to_numpy().astype(int), scores[f"score_{label}"][has_label]


def split_of(folder, *logs, **data):
    config = configured(folder, *logs, data=data)
    return split_data(Source.open(config.data, folder), run_columns(config))


def labels_in(split, label):
    (task,) = (task for task in SplitSummary.read(split).tasks if task.name == label)
    return pa.concat_tables(read_part(split, "train", "validation", "test"))[task.label.key].to_pylist()


@pytest.mark.parametrize("kind", WITHOUT_SEQUENCES)
def test_each_model_learns_each_label_and_is_calibrated_on_the_rows_that_have_it(tmp_path, kind):
    built = build_videos(tmp_path, LOG, model={"type": kind})
    scores = ctrflow.load(built.bundle).predict_all(FRESH)
    assert list(scores) == OUTPUTS
    np.testing.assert_array_equal(scores["score"], scores["score_clicked"])
    for label in LABELS:
        labels, own = known(FRESH, label, scores)
        assert roc_auc_score(labels, own) > 0.75, label
        assert own.mean() == pytest.approx(labels.mean(), abs=0.05), label  # nulls as 0 would halve the likes
    on_gpu = on_device(built.bundle).score_rows(FRESH[:100])
    np.testing.assert_allclose(on_gpu.T, [scores[name][:100] for name in OUTPUTS[1:]], atol=1e-5)


def test_dropping_non_clicks_biases_no_other_task(tmp_path):
    built = build_videos(tmp_path, LOG, train={"negative_rate": 0.2, "calibrate": False, "epochs": 8})
    labels, scores = known(FRESH, "finished", ctrflow.load(built.bundle).predict_all(FRESH))
    assert scores.mean() == pytest.approx(labels.mean(), abs=0.04)  # without weights, it is over by 0.1


def test_each_task_has_its_own_metrics(videos):
    found = Evaluation.read(
        evaluate_bundle(videos.bundle, videos.split, EvaluationConfig(user="user", importance=False))
    )
    scores = ctrflow.load(videos.bundle).predict_all(test := LOG[5400:])
    assert list(found.tasks) == LABELS
    assert found.tasks["clicked"] == found.metrics
    for label, metrics in found.tasks.items():
        pair = known(test, label, scores)
        assert (metrics.auc, metrics.logloss) == pytest.approx(
            (roc_auc_score(*pair), log_loss(*pair)), abs=1e-5
        )
    assert (
        found.tasks["liked"].user_auc < 0.7 < found.tasks["finished"].user_auc
    )  # a like follows the user alone


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"label": []}, "give the name of a column"),
        ({"label": ["clicked", "clicked"]}, "each of them once"),
        ({"label": ["clicked", "seconds"]}, 'the label "seconds" cannot also be a feature'),
        ({"positive": {"likes": "yes"}}, 'which is no label. Did you mean "liked"'),
        ({"id": ["liked"]}, "cannot be a part of id"),
        ({"weight": "liked"}, "cannot also be the label"),
    ],
)
def test_a_config_that_misuses_a_label_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        Config.model_validate(SETTINGS | {"data": SETTINGS["data"] | data})


def test_each_label_has_its_own_spelling(tmp_path):
    log = video_log(600)
    stars = [None if liked is None else 5 if liked else 2 for liked in log["liked"].to_pylist()]
    spelt = replaced(replaced(log, "liked", stars), "finished", np.where(log["finished"], 1, -1))
    split = split_of(
        tmp_path, replaced(spelt, "clicked", np.where(log["clicked"], 1, 0)), positive={"liked": ">=4"}
    )
    assert [labels_in(split, label) for label in LABELS] == [log[label].to_pylist() for label in LABELS]


def test_a_null_main_label_is_still_a_bad_row(tmp_path):
    with pytest.raises(InputError, match=r"row \d+, column liked: an empty value is not a binary label"):
        split_of(tmp_path, video_log(600), label=["liked", "clicked"])


def test_a_label_is_null_in_the_files_from_before_it_was_logged(tmp_path):
    first, second = video_log(300), video_log(900, seed=1, start=300)
    split = split_of(tmp_path, first.drop_columns("liked"), second)
    assert labels_in(split, "liked") == [None] * 300 + second["liked"].to_pylist()


@pytest.mark.parametrize("identity", [{}, {"id": "time"}])
def test_a_like_that_only_a_later_export_has_is_kept(tmp_path, identity):
    log = video_log(1200)
    early = replaced(log[:800], "liked", [*log["liked"].to_pylist()[:500], *[False] * 150, *[None] * 150])
    expected = [
        bool(liked) if 500 <= row < 650 else liked for row, liked in enumerate(log["liked"].to_pylist())
    ]
    assert labels_in(split_of(tmp_path, early, log[400:], **identity), "liked") == expected


@pytest.mark.parametrize("identity", [pytest.param({}, marks=pytest.mark.slow), {"id": "time"}])
def test_a_retrain_learns_a_late_like_once_and_counts_no_click_twice(tmp_path, identity, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 70)
    live = {"lag": "0s", "recent_events": 10, "counters": [{"by": "user", "windows": ["all"]}]}
    settings = {"data": identity, "features": {"live": live}, "train": {"epochs": 1}}
    log = video_log(3600, start=1_700_000_000)
    liked, clicked = log["liked"].to_pylist(), log["clicked"].to_pylist()
    early = replaced(log[:1200], "liked", [*liked[:300], *[False] * 300, *[None] * 300, *liked[900:1200]])
    late = [row for row in range(300, 900) if liked[row] or (row >= 600 and liked[row] is not None)]
    first = build_videos(tmp_path, early, **settings)

    # The second export comes twice, and has lost one of the clicks.
    export = replaced(
        log[:1200], "clicked", [was and row != late[0] for row, was in enumerate(clicked[:1200])]
    )
    logs = [early, log[1200:2400], export, export[::-1]]
    second = build_videos(tmp_path, *logs, parent=hand_over(first), **settings)
    data = SplitSummary.read(second.split)
    corrected = pa.concat_tables(read_part(second.split, "train"))[-data.corrected_rows :]
    found = zip(
        *(corrected[c.key].to_pylist() for c in (data.time, *(t.label for t in data.tasks))), strict=True
    )
    assert sorted(found) == [(1_700_000_000 + row, 1, None, liked[row]) for row in late]

    third = build_videos(tmp_path, *logs, log[2400:], log[:1100], parent=hand_over(second), **settings)
    assert SplitSummary.read(third.split).corrected_rows == 0
    afresh = build_videos(tmp_path / "afresh", log, **settings)
    asked = [{"video": 1, "user": user, "seconds": 1, "time": 1_700_004_000} for user in range(30)]
    counted, expected = (features(Bundle(built.bundle).live.state, asked) for built in (third, afresh))
    assert counted.to_pylist() == expected.to_pylist()


@pytest.mark.parametrize(("rows", "error"), [(600, TooFewRows), (12_000, InputError)])
def test_a_label_that_the_test_rows_lack_stops_the_run(tmp_path, rows, error):
    log = video_log(rows)
    lost = replaced(log, "liked", [*log["liked"].to_pylist()[: rows * 9 // 10], *[None] * (rows // 10)])
    with pytest.raises(
        InputError, match=r"column liked: none of the [\d,]+ test rows has the label"
    ) as caught:
        split_of(tmp_path, lost)
    assert type(caught.value) is error


def verdict(challenger, champion, history=None):
    config = PromotionConfig(margin="5%")
    return judge(
        challenger.bundle,
        champion.bundle,
        challenger.source,
        challenger.split,
        config,
        history=history or History(),
    )


def not_passed(found):
    return {check.title for check in found.checks if check.status in ("failed", "inconclusive")}


NEXT = video_log(8000, seed=1, start=6000)


def test_the_gate_promotes_a_retrain_that_is_good_in_every_task(tmp_path, videos):
    parent = hand_over(videos)
    retrained = build_videos(tmp_path, LOG, NEXT, parent=parent)
    assert parent.changes(retrained.config) == []
    assert parent.changes(configured(tmp_path, data={"label": LABELS[:2]})) == ["label or time", "features"]
    assert (found := verdict(retrained, videos)).outcome == "promoted", found.reason
    assert {"log loss", "log loss of finished", "log loss of liked"} <= {
        c.title for c in found.checks if c.status == "passed"
    }
    assert set(found.other_decays) == set(LABELS[1:])
    spent = History(other_decays={"liked": 0.3})
    assert verdict(retrained, videos, spent).other_decays["liked"] == pytest.approx(0.3, abs=0.05)


def test_the_gate_rejects_a_model_that_is_worse_in_one_task_alone(tmp_path, videos):
    liked = NEXT["liked"].to_pylist()
    noise = np.random.default_rng(0).permutation(liked[:7200]).tolist()
    found = verdict(build_videos(tmp_path, replaced(NEXT, "liked", noise + liked[7200:])), videos)
    assert found.outcome == "rejected"
    assert found.reason.startswith('for "liked", log loss')
    assert all(title.endswith("of liked") for title in not_passed(found))


def test_the_gate_holds_a_model_that_learnt_a_broken_label(tmp_path, videos):
    is_kept = np.random.default_rng(0).random(len(NEXT)) < 0.3
    found = verdict(
        build_videos(tmp_path, replaced(NEXT, "finished", NEXT["finished"].to_numpy() & is_kept)), videos
    )
    assert (found.is_held, not_passed(found)) == (True, {"click rate of finished"})


def test_a_new_task_is_judged_alone_and_a_lost_one_needs_approval(tmp_path, videos):
    single = build_videos(tmp_path / "single", NEXT, data={"label": "clicked"})
    lost = verdict(single, videos)
    assert (lost.outcome, 'lacks the champion\'s outputs "score_clicked", ' in lost.reason) == (
        "waiting",
        True,
    )
    gained = verdict(build_videos(tmp_path / "several", video_log(8000, seed=2, start=14_000)), single)
    statuses = {check.title: check.status for check in gained.checks}
    assert (gained.outcome, statuses["log loss of liked"], statuses["signal of liked"]) == (
        "promoted",
        "skipped",
        "passed",
    )


def test_the_monitor_names_the_task_whose_auc_has_fallen(videos):
    bundle = Bundle(videos.bundle)
    scored = ScoredTable.of(bundle, read_rows(FRESH, bundle.signature.inputs))
    finished, liked = FRESH["finished"].to_numpy(), FRESH["liked"].cast(pa.int8()).fill_null(-1).to_numpy()
    aucs = {
        "finished": measure_auc(finished, scored.scores[:, 1]),
        "liked": measure_auc(liked[::-1], scored.scores[:, 2]),
    }
    drift = find_drift(
        Baseline.read(videos.bundle), read_signals(bundle, scored), None, MonitorConfig(), aucs
    )
    assert [str(finding)[:22] for finding in drift.drifted] == ['AUC of "liked" fell by']
    assert drift.other_aucs["finished"].value > 0.75 > drift.other_aucs["liked"].value
    assert {finding.column for finding in drift.findings if finding.kind == "scores"} == {
        "score",
        *OUTPUTS[2:],
    }


MODULE = """\
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, dense, sparse, dim, names, tasks=1):
        assert names == ("user", "title")
        super().__init__(dense + sparse * dim, tasks)

    def forward(self, dense, vectors):
        return super().forward(torch.cat([dense, vectors.flatten(1)], 1))
"""


def test_a_users_module_gets_the_vectors_and_gives_a_logit_for_each_label(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(SETTINGS, "model", {"type": "video_net:Net", "embedding_dim": 4})
    (tmp_path / "video_net.py").write_text(MODULE.replace(", tasks=1", "").replace("dim, tasks", "dim, 1"))
    with pytest.raises(InputError, match=r"\[batch, 3\]. A constructor with a parameter `tasks`"):
        configured(tmp_path, LOG)
    (tmp_path / "video_net.py").write_text(MODULE)
    scores = ctrflow.load(build_videos(tmp_path, LOG).bundle).predict_all(FRESH)
    assert min(roc_auc_score(*known(FRESH, label, scores)) for label in LABELS) > 0.7


@pytest.mark.parametrize("kind", ["dcn_v2", pytest.param("ple", marks=pytest.mark.slow)])
def test_a_conditional_label_is_scored_over_all_rows_and_never_above_its_condition(tmp_path, kind):
    built = build_videos(tmp_path, LOG, data={"given": {"liked": "clicked"}}, model={"type": kind})
    scores, liked = ctrflow.load(built.bundle).predict_all(FRESH), FRESH["liked"].fill_null(False).to_numpy()
    assert None not in labels_in(built.split, "liked")
    assert (scores["score_liked"] <= scores["score_clicked"]).all()
    assert scores["score_liked"].mean() == pytest.approx(liked.mean(), abs=0.03)
    assert roc_auc_score(liked, scores["score_liked"]) > 0.77  # the true chances give 0.80
    on_gpu = on_device(built.bundle).score_rows(FRESH[:100])
    np.testing.assert_allclose(on_gpu[:, 2], scores["score_liked"][:100], atol=1e-5)


def test_each_label_has_click_rates_from_the_rows_that_have_it(videos):
    features = FittedFeatures.read(videos.shards / STATE)
    assert features.number_names[2:] == ["target(user)", "target(user, 1)", "target(user, 2)"]
    train = LOG[: SplitSummary.read(videos.split).rows["train"]]
    row = {"user": 4, "seconds": 1, "video": 1}
    for label, found in zip(LABELS, Bundle(videos.bundle).encode_rows([row]).dense[0, 2:5], strict=True):
        labels = train[label].drop_null().to_numpy()
        own = train.filter(train["user"].to_numpy() == 4)[label].drop_null().to_numpy()
        usual, smoothing = (labels.sum() + 0.5) / (len(labels) + 1), features.statistics[1].operator.smoothing
        assert found == pytest.approx(
            logit((own.sum() + smoothing * usual) / (len(own) + smoothing)) - logit(usual), abs=1e-5
        )
