from ctrflow.config.schema import Config
from ctrflow.training.resolving import resolve_config
from tests.synthetic import settings


def resolved(folder, **features):
    return resolve_config(Config.model_validate(settings(features=features)), folder).features


def test_only_options_that_were_left_out_are_filled_in(tmp_path):
    dense = {"a": None, "b": {"log": False}, "c": {"buckets": None}, "d": {"buckets": [5]}}
    categorical = {"user": None, "city": {"count": False}, "item": {"target": False}}
    features = resolved(tmp_path, dense=dense, categorical=categorical)
    assert [options.buckets for options in features.dense.values()] == ["auto", "auto", None, (5,)]
    assert not features.dense["b"].log
    assert [options.count for options in features.categorical.values()] == [True, False, True]
    assert [options.target for options in features.categorical.values()] == [True, True, False]


def test_they_can_be_switched_off(tmp_path):
    assert resolved(tmp_path, automatic=False) == Config(**settings(features={"automatic": False})).features
