"""Training on Parquet that a stock NVTabular workflow has encoded."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrflow
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.config.location import Location
from ctrflow.config.schema import Config
from ctrflow.data.inference.draft import draft_config
from ctrflow.data.sources.merlin import with_schema_features
from ctrflow.evaluation.stage import Evaluation, evaluate_bundle
from tests.features.fitting import needs_nvtabular
from tests.synthetic import build, click_log, settings

DATA = {"path": "encoded", "format": "nvtabular"}
NONE = {"dense": [], "categorical": [], "multi_hot": []}


def features_of(folder):
    return with_schema_features(Config.model_validate(settings(data=DATA, features=NONE)), folder).features


@needs_nvtabular
@pytest.mark.filterwarnings("ignore")
def test_the_schema_gives_the_features_and_the_codes_are_kept(tmp_path):
    from ctrflow.features.engines.nvtabular_patches import nvt

    frame = click_log().to_pandas()
    frame["tags"] = [(text or "t0").split("|") for text in frame["tags"]]
    frame["friend"] = frame["user"].to_numpy()[::-1]
    graph = (
        ([["user", "friend"], "city", "tags"] >> nvt.ops.Categorify(out_path=str(tmp_path)))
        + (["price"] >> nvt.ops.FillMedian() >> nvt.ops.LogOp() >> nvt.ops.Normalize())
        + (["clicked"] >> nvt.ops.AddTags(["target"]))
    )
    nvt.Workflow(graph).fit_transform(nvt.Dataset(frame, cpu=True)).to_parquet(str(tmp_path / "encoded"))

    features = features_of(tmp_path).model_dump(exclude_defaults=True)
    assert features == {
        "dense": {"price": {"log": False, "scale": "none"}},
        "categorical": {"user": {"codes": 43}, "friend": {"vocabulary": "user"}, "city": {"codes": 6}},
        "multi_hot": {"tags": {"codes": 15}},
    }
    assert "friend: {vocabulary: user}" in draft_config(
        Location(path=str(tmp_path / "encoded")), ["clicked"], None, FileFormat(), tmp_path / "ads.yaml"
    )
    built = build(tmp_path, click_log(1), data=DATA, features=features | {"engine": "nvtabular"})
    # Seeds give 0.798 to 0.817, and at most 0.781 without the users, the tags or the price.
    assert Evaluation.read(evaluate_bundle(built.bundle, built.split)).metrics.auc > 0.79
    rows, model = (
        pq.read_table(next((tmp_path / "encoded").glob("*.parquet")))[:50].to_pylist(),
        ctrflow.load(built.bundle),
    )
    inputs = Bundle(built.bundle).encode_rows(rows)
    np.testing.assert_array_equal(
        inputs.ids - 2, [[row[name] for name in features["categorical"]] for row in rows]
    )
    np.testing.assert_allclose(inputs.dense[:, 0], [row["price"] for row in rows], atol=1e-6)
    with pytest.raises(ctrflow.InputError, match='"43" is not a code from 0 to 42'):
        model.predict([rows[0] | {"friend": 43}])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (None, "to_parquet writes it"),
        ("[]", "is not a Merlin schema"),
        ('{"feature": [{"name": "a"}]}', "tags no column"),
        ('{"feature": [{"name": "a", "annotation": {"tag": ["categorical"]}}]}', "no largest code"),
    ],
)
def test_an_unusable_schema_is_named(tmp_path, schema, message):
    (tmp_path / "encoded/.merlin").mkdir(parents=True)
    pq.write_table(pa.table({"a": [1]}), tmp_path / "encoded/part_0.parquet")
    if schema:
        (tmp_path / "encoded/.merlin/schema.json").write_text(schema)
    with pytest.raises(ctrflow.InputError, match=message):
        features_of(tmp_path)
