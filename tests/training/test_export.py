import numpy as np
import onnx
import pytest
import torch

from ctrflow import CtrflowError
from ctrflow.bundle.cpu.onnx_session import whole_graph, whole_graph_inputs
from ctrflow.bundle.format import tables
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import ServingConfig
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.splitting.stage import read_part
from ctrflow.export import stage as export
from ctrflow.export.trained_network import TrainedNetwork
from ctrflow.features.operators import scaling
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.models.base import Architecture
from ctrflow.models.batch import Fields
from ctrflow.models.onnx_export import NamedScorer, export_dense_part
from ctrflow.models.scorer import Scorer
from tests.synthetic import EVERY_OPERATOR, NVTABULAR_IF_INSTALLED, build, click_log

ONLY = {"dense": [], "categorical": [], "multi_hot": []}
SUMMED = {"multi_hot": {"tags": {"pooling": "sum"}}, "crosses": [["user", "city"]]}


def network_of(built, bundle):
    return TrainedNetwork(bundle.features, built.weights)


def score_whole_graph(folder, inputs):
    feed = whole_graph_inputs(FittedFeatures.read(folder / STATE), inputs)
    return whole_graph(folder, 1).run(["score"], feed)[0][:, None]


@pytest.mark.parametrize(
    ("model", "features"),
    [
        pytest.param({"type": "dcn"}, {}, marks=pytest.mark.slow),
        ({"type": "dcn_v2", "cross_rank": 3, "structure": "parallel", "dropout": 0.2}, {}),
        pytest.param({"type": "deepfm"}, {}, marks=pytest.mark.slow),
        ({"type": "dlrm"}, {}),
        ({"type": "wide_deep"}, SUMMED),
        ({"type": "deepfm", "embedding_dim": 1}, EVERY_OPERATOR),
        pytest.param({"type": "wide_deep"}, EVERY_OPERATOR, marks=pytest.mark.slow),
        pytest.param({"type": "dlrm"}, {"dense": []}, marks=pytest.mark.slow),
        pytest.param({"type": "dlrm"}, ONLY | {"dense": ["price"]}, marks=pytest.mark.slow),
        pytest.param({"type": "deepfm"}, ONLY | {"dense": ["price"]}, marks=pytest.mark.slow),
        pytest.param({"type": "deepfm"}, ONLY | {"multi_hot": ["tags"]}, marks=pytest.mark.slow),
        pytest.param({"type": "wide_deep"}, ONLY | {"categorical": ["user"]}, marks=pytest.mark.slow),
    ],
)
def test_onnx_matches_torch_at_any_batch_size_and_bag_length(tmp_path, model, features):
    built = build(
        tmp_path,
        click_log(1000),
        model=model,
        features=features | NVTABULAR_IF_INSTALLED,
        train={"epochs": 2},
    )
    onnx.checker.check_model(built.bundle / "model.onnx", full_check=True)
    bundle, cached = (Bundle(built.bundle, cache=mode) for mode in ("off", "on"))
    rng = np.random.default_rng(0)
    network = network_of(built, bundle)
    for count, longest in [(1, 0), (1, 3000), (2, 1), (3, 0), (65, 300), (9000, 5)]:
        rows = click_log(count, seed=count).to_pydict()
        rows["tags"] = [
            [f"t{n}" for n in rng.integers(14, size=rng.integers(longest + 1))] for _ in range(count)
        ]
        inputs = bundle.encoder.encode(read_rows(rows, bundle.signature.inputs))
        expected = network.score(inputs)
        for model in (bundle, cached):
            np.testing.assert_allclose(model.score_rows(rows), expected, rtol=0, atol=1e-5)
        np.testing.assert_allclose(score_whole_graph(built.bundle, inputs), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["dcn", "dcn_v2"])
@pytest.mark.slow
def test_rounding_in_long_summed_bags_does_not_discard_a_model(tmp_path, kind):
    rng = np.random.default_rng(0)
    tags = ["|".join(map(str, rng.zipf(1.3, rng.integers(300)) % 500)) for _ in range(3000)]
    built = build(
        tmp_path, click_log(3000).set_column(4, "tags", [tags]), model={"type": kind}, features=SUMMED
    )
    bundle, inputs = Bundle(built.bundle), read_shard(shard_paths(built.shards, "test")[0]).inputs
    np.testing.assert_allclose(bundle.score(inputs), network_of(built, bundle).score(inputs), atol=1e-4)


def test_columns_that_share_a_vocabulary_share_one_table_and_its_sums(tmp_path):
    log = click_log(2000)
    log = log.append_column("tag", [[f"t{user % 12}" for user in log["user"].to_pylist()]])
    log = log.append_column("older", log["tags"].take(np.arange(2000)[::-1]))
    features = {
        "categorical": ["user", "tag"],
        "multi_hot": {"tags": {"vocabulary": "tag"}, "older": {"vocabulary": "tag", "last": 2}},
    }
    bundle = Bundle(
        folder := build(
            tmp_path, log, features=features, model={"linear": False}, cache={"enabled": True}
        ).bundle
    )
    assert [table.features for table in bundle.manifest.tables] == [(0,), (1, 2, 3)]
    assert sorted(path.name for path in folder.glob("[tc]a*")) == [
        "cache-1.safetensors",
        "table-0.npy",
        "table-1-sums.npy",
        "table-1.npy",
    ]
    inputs = Bundle(folder, cache="off").encode_rows(
        [{"price": 1, "user": 1, "tag": "t7", "tags": "t7", "older": "t1|t2|t7"}]
    )
    assert inputs.ids[0, 1] == inputs.bags[0].indices[0] == inputs.bags[1].indices[1]


@pytest.mark.parametrize(("kind", "dtype", "step"), [("fp16", "float16", 2**-10), ("int8", "uint8", 1 / 255)])
def test_smaller_tables_are_what_every_path_scores_with(built, kind, dtype, step):
    config = built.config.model_copy(update={"serving": ServingConfig(tables=kind)})
    folder = export.export_bundle(
        config, built.split, built.profile, built.shards, built.weights, built.caches
    )
    bundle, inputs = Bundle(folder), read_shard(shard_paths(built.shards, "test")[0]).inputs
    network = network_of(built, bundle)
    exact = network.score(inputs)
    for number, weight in enumerate(network.tables):
        stored = np.load(folder / f"table-{number}.npy")
        assert stored.dtype == dtype
        if kind == "int8":
            scales = np.load(folder / f"table-{number}-scales.npy").astype(np.float64)
            stored = stored * scales[:, :1] + scales[:, 1:]
        largest = np.abs(weight).max(1, keepdims=True)
        assert (np.abs(stored - weight) <= step * largest + 1e-7).all()
        network.tables[number] = stored.astype(np.float32)
    assert np.load(folder / "table-2-sums.npy").dtype == np.float32
    rounded = network.score(inputs)
    assert 2e-6 < np.abs(rounded - exact).max() < 0.01
    np.testing.assert_allclose(bundle.score(inputs), rounded, rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        bundle.score_table(next(read_part(built.split, "test"))), rounded, rtol=0, atol=1e-6
    )
    np.testing.assert_allclose(score_whole_graph(folder, inputs), rounded, rtol=0, atol=1e-6)


@pytest.mark.parametrize("fault", ["sums", "encoder"])
def test_a_bundle_that_scores_differently_is_discarded(built, home, monkeypatch, fault):
    if fault == "sums":
        values = tables.StoredTable.values
        monkeypatch.setattr(tables.StoredTable, "values", lambda table, ids: values(table, ids) * 1.01)
    else:
        monkeypatch.setattr(scaling, "_scale_values", lambda _, values: np.nan_to_num(values))
    with pytest.raises(CtrflowError, match="discarded"):
        export.export_bundle(
            built.config, built.split, built.profile, built.shards, built.weights, built.caches
        )
    assert list(home.rglob("*.onnx")) == []


def test_the_branches_of_a_graph_hold_no_path_of_this_machine():
    class Branching(Architecture):
        def forward(self, batch):
            x = batch.numbers
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    model = export_dense_part(NamedScorer(Scorer(Branching(Fields(("price",), ())), [(1, 0)]), {"score": 0}))
    assert "If" in [node.op_type for node in model.graph.node]
    assert __file__.encode() not in model.SerializeToString()
