import re
import subprocess
import sys
from pathlib import Path

import pytest

from ctrflow import InputError
from ctrflow.config.loading import load_config

MINIMAL = "name: ads\ndata: {path: a.csv, label: y}\nfeatures: {categorical: [user]}\n"


def load(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return load_config(tmp_path / "c.yaml")


def test_data_label_and_roles_are_enough(tmp_path):
    config = load(tmp_path, MINIMAL + "train:\n")
    assert (config.model.type, config.data.split) == ("dcn_v2", None)


@pytest.mark.parametrize(("written", "read"), [("user", ("user",)), ("[]", ()), ("null", None)])
def test_one_name_is_a_list_and_unset_slices_are_not_empty_ones(tmp_path, written, read):
    assert load(tmp_path, MINIMAL + f"promotion: {{slices: {written}}}").promotion.slices == read


def test_a_role_is_a_list_or_a_mapping(tmp_path):
    roles = "{multi_hot: , dense: [7, no], categorical: {a: , b: {min_count: 5}}}"
    config = load(tmp_path, MINIMAL.replace("{categorical: [user]}", roles) + "train: {learning_rate: 1e-3}")
    assert list(config.features.dense) == ["7", "no"]
    assert [options.min_count for options in config.features.categorical.values()] == [2, 5]
    assert config.train.learning_rate == 0.001


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label", "lable", 'no key "data.lable". Did you mean "label"?'),
        ("features", "feature", 'Did you mean "features"?'),
        ("[user]", "{user: {mincount: 2}}", 'Did you mean "min_count"?'),
        ("name: ads", "name: ads\nepochs: 3", 'Did you mean "train.epochs"?'),
        ("name: ads", "name: ads\nschedule: {chron: x}", 'Did you mean "cron"?'),
        ("name: ads", "name: ads\nschedule: {retrain: x}", 'Did you mean "cron"'),
        ("name: ads", "name: ads\nschedule: {score: x}", "needs score.path"),
        ("name: ads", "name: ads\nnotify: {blocks: slack}", "by its type and its name"),
        ("name: ads", "name: ads\nmodel: {type: dcnv2}", 'Did you mean "dcn_v2"?'),
        ("name: ads", "name: ads\nmodel: dlrm", "model: this should be a mapping"),
        (
            "name: ads",
            "name: ads\nmodel: {type: dlrm, cross_rank: 0}",
            "model.cross_rank: this should be greater",
        ),
        (
            "name: ads",
            "name: ads\ntrain: {epochs: 0}",
            'train.epochs: this should be greater than 0, not "0"',
        ),
        ("name: ads", "name: ads\npromotion: {margin: .nan}", "promotion.margin"),
        ("name: ads", "name: ads\ntune: {space: {train.gpu_percent: [5, 9]}}", "cannot be tuned"),
        ("name: ads", "name: ads\nname: again", "line 2"),
        ("name: ads", "name: ads\n3: x", "3"),
        ("name: ads", "name: a'b", "name: use up to 100 letters"),
        ("name: ads", "name: !!python/object/apply:os.getpid []", "not valid YAML"),
        (", label: y", "", 'the key "data.label" is missing'),
        ("label: y", "label: y, split: [0.5, 0.1, 0.1]", "add up to 1"),
        ("label: y", "label: y, split: [0.8, 1d, 1d]", "{validation: 1d, test: 1d}"),
        ("label: y", "label: y, split: {test: 1d}", "needs data.time"),
        ("label: y", "label: y, time: t, split: {tests: 1d}", 'Did you mean "test"?'),
        ("label: y", "label: y, time: t, label_delay: 6", '"6" is not a duration'),
        ("label: y", "label: y, time_format: DD/MM", "a strptime pattern"),
        ("label: y", "label: y, encoding: rot13", "no text encoding"),
        ("label: y", "label: y, nulls: [null]", "put quotes around"),
        ("label: y", "label: y, join: [{path: u.csv, keys: u}]", 'Did you mean "key"?'),
        ("[user]", "{user: {hash: 9, min_count: 3}}", "min_count has no effect beside hash"),
        ("[user]", "{user: {hash: true}}", "hash: this is no switch"),
        ("[user]", "{user: {buckets: 9}}", "an option under dense"),
        ("[user]", "[user, b], crosses: [user, b]", "crosses: [[a, b]]"),
        ("name: ads", "name: >=4", "Put quotes around"),
        ("[user]", "{user: {embed: false, count: false, target: false}}", "the column does nothing"),
        ("[user]", "[user], multi_hot: {h: {vocabulary: usr}}", 'Did you mean "user"?'),
        ("[user]", "[user], dense: {x: {buckets: [5, 1]}}", "rising edges"),
        ("[user]", "[user], dense: {x: {clip: [5, 1]}}", "[lowest, highest]"),
        ("[user]", "[user], times: {t: {zone: Paris}}", "no time zone"),
        ("[user]", "[user, b], crosses: [{columns: [user, b], hashes: 9}]", 'Did you mean "hash"?'),
        ("[user]", "[user, y]", "cannot also be a feature"),
        ("[user]", "[user], dense: [user]", '"user" is listed more than once'),
        ("[user]", "[user, user]", '"user" is listed more than once'),
        ("[user]", "user", "give a list of columns"),
        ("[user]", "[]", "at least one column"),
        ("[user]", "[user, item], crosses: [[user, itme]]", 'Did you mean "item"?'),
        ("a.csv", "2024-13-45", "not valid YAML"),
        ("a.csv", "*.csv", "Put quotes around"),
        ("name: ads", "name: ads\nmodel: {hidden: []}", "model.hidden: this cannot be empty"),
        ("name: ads", "name: ads\nmodel: {hidden: [8, true]}", "model.hidden: this takes numbers"),
        ("name: ads", "name: ads\nserving: {blend: {y: true}}", "serving.blend: this takes numbers"),
        ("name: ads", "name: ads\ncache: {gpu_percents: [true]}", "so it cannot hold true"),
        ("name: ads", "name: ads\ncache: {gpu_percents: [9], enabled: false}", "no effect beside enabled"),
        ("name: ads", "name: ads\ncache: {gpu_percents: [9], budget: 0}", "no effect beside budget: 0"),
        (MINIMAL, "", "is not a config"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"c.yaml.*{re.escape(message)}"):
        load(tmp_path, MINIMAL.replace(old, new))


def test_the_reference_is_what_the_schema_gives():
    subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "docs/reference/generate.py", "--check"], check=True
    )


def nested_aliases(form):
    lines = ["  a0: &a0 {key: value}"]
    lines += [f"  a{n}: &a{n} {form % ', '.join([f'*a{n - 1}'] * 9)}" for n in range(1, 12)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "options",
    [
        nested_aliases("[%s]"),
        nested_aliases("{<<: [%s]}"),
        "  a: &a [*a]",
        f"  a: &a {'x' * 10_000}\n  b: [{', '.join(['*a'] * 200)}]",
    ],
    ids=["lists", "merges", "a cycle", "long text"],
)
def test_aliases_cannot_expand_a_config_past_its_limit(tmp_path, options):
    with pytest.raises(InputError, match=r"c\.yaml, line \d+: with its aliases written out.* limit of 1 MB"):
        load(tmp_path, f"{MINIMAL}tune:\n{options}")


def test_aliases_and_merges_share_options(tmp_path):
    roles = "{categorical: {a: &rare {min_count: 5}, b: *rare, c: {<<: *rare, max_size: 9}}}"
    config = load(tmp_path, MINIMAL.replace("{categorical: [user]}", roles))
    assert [options.min_count for options in config.features.categorical.values()] == [5, 5, 5]


def test_a_name_must_fit_a_folder(tmp_path):
    longest = load(tmp_path, MINIMAL.replace("ads", "広" * 80)).name
    (tmp_path / f"{longest}@challenger").mkdir()
    with pytest.raises(InputError, match="name: it takes 300 bytes in UTF-8, and the limit is 240"):
        load(tmp_path, MINIMAL.replace("ads", "広" * 100))
