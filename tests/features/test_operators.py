"""Each operator against known answers. `fit_and_encode` holds both engines and the encoder to them."""

from decimal import Decimal
from itertools import combinations

import mmh3
import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

from ctrflow import InputError
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.storage.partitions import PARTITION_ROWS
from ctrflow.data.values.columns import Column
from ctrflow.features.operators.buckets import EDGE_PRICE
from ctrflow.features.operators.coder import NULL
from tests.features.fitting import fit_and_encode

UNKNOWN = 2


def encode_ids(train, new, role="categorical", **options):
    return fit_and_encode({role: {"c": options}}, [{"c": train}], {"c": new}).inputs.ids[:, 0].tolist()


def encode_numbers(train, new, **options):
    return fit_and_encode({"dense": {"x": options}}, [{"x": train}], {"x": new}).inputs.dense[:, 0]


def bucket(text, count):
    return 2 + mmh3.hash(text, signed=False) % count


def test_an_unseen_id_is_unknown_not_a_neighbour():
    assert encode_ids([10, 30, 30], [30, 10, 20, None, 30.0, "30"], min_count=1) == [
        3,
        4,
        UNKNOWN,
        NULL,
        3,
        3,
    ]


def test_large_ids_beside_a_null_stay_distinct():
    ids = [2**53, 2**53 + 1, None, 2**63 + 5]
    assert encode_ids(ids, ids, min_count=1) == [3, 4, NULL, 5]


def test_threshold_and_cap_work_together_and_ties_go_by_text():
    train = list("zzzzz" + "dcba" * 2 + "q")
    assert encode_ids(train, list("zabcdq"), min_count=2) == [3, 4, 5, 6, 7, UNKNOWN]
    assert encode_ids(train, list("zabcdq"), min_count=2, max_size=3) == [3, 4, 5, UNKNOWN, UNKNOWN, UNKNOWN]


def test_codes_of_a_capped_vocabulary_with_unknown_buckets_map_back_to_values():
    roles = {"categorical": {"c": {"max_size": 2, "unknown_buckets": 5}}}
    fitted = fit_and_encode(roles, [{"c": list("bbbaacc")}], {"c": ["a", "b", "c", "x", 7, 7.0, "x"]})
    stored = pa.ipc.open_file(fitted.files["vocabulary-0.arrow"]).read_all()
    assert stored.to_pydict() == {"value": ["b", "a"], "count": [3, 2]}
    assert fitted.inputs.ids[:, 0].tolist() == [8, 7, *(bucket(text, 5) for text in "cx77x")]
    assert fitted.features.coders[0].rows == 9


def test_a_value_has_one_hash_bucket_in_any_type_row_or_bag():
    roles = {"categorical": {"c": {"hash": 1000}}, "multi_hot": {"b": {"vocabulary": "c"}}}
    rows = {"c": [7, "7", None, 7.0, "007"], "b": [[7, "é"], [], None, "7.0", []]}
    inputs, seven = fit_and_encode(roles, [rows], rows).inputs, bucket("7", 1000)
    assert inputs.ids[:, 0].tolist() == [seven, seven, NULL, seven, bucket("007", 1000)]
    assert inputs.bags[0].indices.tolist() == [seven, bucket("é", 1000), seven]


def test_codes_are_kept_and_checked():
    assert encode_ids([0, 3], [0, "3", None], codes=4) == [2, 5, NULL]
    for wrong in (4, -1, "a", "03"):
        with pytest.raises(InputError, match=r"row 2, column c: .* is not a code from 0 to 3"):
            encode_ids([0], [0, wrong], codes=4)


def test_columns_with_no_value_or_no_known_value():
    assert encode_ids([None, None], ["a", None]) == [UNKNOWN, NULL]
    assert encode_ids(["once", "only"], ["once", None]) == [UNKNOWN, NULL]
    assert encode_ids(["a", "a"], [None]) == [NULL]
    empty = fit_and_encode({"multi_hot": ["b"]}, [{"b": [[], None]}], {"b": [["a"], None]}).inputs
    assert [array.tolist() for array in empty.bags[0]] == [[UNKNOWN], [0, 1, 1]]


def test_a_cross_with_a_null_has_its_own_id():
    rows = {"a": ["a"] * 4, "b": ["x", "x", None, None]}
    inputs = fit_and_encode({"categorical": ["a", "b"], "crosses": [["a", "b"]]}, [rows], rows).inputs
    assert inputs.ids[:, 2].tolist() == [4, 4, 3, 3]


def test_a_shared_vocabulary_has_its_columns_values_and_then_those_of_the_others():
    roles = {
        "categorical": {"last": {"vocabulary": "item"}, "item": {}},
        "multi_hot": {"history": {"vocabulary": "item"}},
    }
    rows = {"item": ["a", "a", "c", None], "last": [*"decc"], "history": ["a|b", "b|b|d", "c", ""]}
    inputs = fit_and_encode(roles, [rows], rows).inputs
    assert inputs.ids.T.tolist() == [[5, UNKNOWN, UNKNOWN, UNKNOWN], [3, 3, UNKNOWN, NULL]]
    assert inputs.bags[0].indices.tolist() == [3, 4, 4, 4, 5, UNKNOWN]


@pytest.mark.parametrize("limit", [{"min_count": 2}, {"min_count": 1, "max_size": 30}])
@pytest.mark.parametrize("owner", ["item", "history"])
def test_whether_an_item_is_known_does_not_give_its_click_away(owner, limit):
    rng = np.random.default_rng(0)
    items = rng.integers(150, size=200).tolist()
    options = {
        name: limit if name == owner else {"vocabulary": owner} for name in ("item", "history", "last")
    }
    roles = {"multi_hot": {"history": options.pop("history")}, "categorical": options}
    ids = []
    for clicks in rng.random((2, 200)) < 0.3:
        past = [[item for item, click in zip(items[:n], clicks, strict=False) if click] for n in range(200)]
        rows = {"item": items, "history": [p[-5:] for p in past], "last": [(p or [None])[-1] for p in past]}
        ids.append(fit_and_encode(roles, [rows], rows).inputs.ids[:, 0].tolist())
    assert ids[0] == ids[1]
    assert 20 < ids[0].count(UNKNOWN) < 180


@pytest.mark.parametrize(("end", "expected"), [("first", [3, 4, 3]), ("last", [4, 5, 3])])
def test_a_sliced_bag_is_fitted_and_encoded_without_the_rest(end, expected):
    rows = {"b": [["a", None, "b", "c"], [], ["a"]]}
    options = {end: 2, "min_count": 1}
    bags = fit_and_encode({"multi_hot": {"b": options}}, [rows], rows).inputs.bags[0]
    assert bags.offsets.tolist() == [0, 2, 2, 3]
    assert bags.indices.tolist() == expected


def test_dense_values_are_logged_standardised_and_filled():
    rows = {"x": [-2, -1, 5, None], "filled": [1, 2, 3, None], "constant": [0.1] * 4, "null": [None] * 4}
    roles = {"dense": {"x": {}, "filled": {"log": False, "fill": 6}, "constant": {}, "null": {}}}
    x, filled, constant, null = fit_and_encode(roles, [rows], rows).inputs.dense.T
    logs = np.array([-np.log(3), -np.log(2), np.log(6)])
    np.testing.assert_allclose(x, [*(logs - logs.mean()) / logs.std(ddof=1), 0], atol=1e-6)
    np.testing.assert_allclose(filled, np.array([-2, -1, 0, 3]) / np.std([1, 2, 3, 6], ddof=1), atol=1e-6)
    np.testing.assert_allclose([constant, null], 0, atol=1e-6)


def test_clipping_comes_before_min_max_scaling():
    scaled = encode_numbers(
        [-50, 10, 1e6], [-1, 0, 25, 100, 500, None], log=False, clip=[0, 100], scale="minmax"
    )
    np.testing.assert_allclose(scaled, [0, 0, 0.25, 1, 1, 110 / 300], atol=1e-6)


@pytest.mark.parametrize("scale", ["standard", "minmax", "none"])
def test_a_huge_value_stays_finite_in_float16(scale):
    assert np.isfinite(
        encode_numbers([1, 2], [1.6e6, -1e38], log=False, scale=scale).astype(np.float16)
    ).all()


@pytest.mark.parametrize("constant", [0.1, 0.7, 1995.3])
def test_a_constant_column_does_not_magnify_later_values(constant):
    np.testing.assert_allclose(
        encode_numbers([constant] * 7, [constant + 1, 1e38], log=False), [1, 10], atol=1e-6
    )


@pytest.mark.parametrize("scale", ["standard", "minmax"])
@pytest.mark.parametrize("constant", [1, 3, 0.3, 1995.3])
def test_a_constant_column_stays_constant_over_a_whole_partition(constant, scale):
    train = np.full(PARTITION_ROWS, float(constant))
    found = encode_numbers(train, [constant, constant + 1], scale=scale)
    np.testing.assert_allclose(found, [0, np.log1p(constant + 1) - np.log1p(constant)], atol=1e-6)


def test_a_narrow_column_keeps_its_spread():
    seconds = (1.7e9 + np.arange(3600.0)).tolist()
    partitions = [{"x": seconds[:99]}, {"x": [None]}, {"x": seconds[99:]}]
    assert fit_and_encode({"dense": ["x"]}, partitions, {"x": seconds}).inputs.dense.std() == pytest.approx(
        1, abs=1e-3
    )


def test_fixed_buckets():
    assert encode_ids([1], [-5, 10, 49.9, 50, None], "dense", buckets=[10, 50]) == [2, 3, 3, 4, NULL]


@pytest.mark.parametrize(
    ("train", "edges"),
    [
        (range(100), (25, 50, 75)),
        ([0] * 97 + [1, 2, 3], (1, 2, 3)),
        ([0] * 970 + [*range(1, 31)], (1, 11, 21)),
        ([0] + [1] * 99, (1,)),
        ([5, 5], ()),
        ([None], ()),
    ],
)
def test_quantile_buckets_are_even_and_never_empty(train, edges):
    rows = {"x": list(train)}
    assert fit_and_encode({"dense": {"x": {"buckets": 4}}}, [rows], rows).features.coders[0].edges == edges


@pytest.mark.parametrize("buckets", [4, "auto"])
@pytest.mark.parametrize("train", [[*range(101)], [0] * 90 + [*range(1, 12)], [7]])
def test_a_null_takes_the_medians_bucket_unless_training_had_nulls(train, buckets):
    null, median = encode_ids(train, [None, float(np.median(train))], "dense", buckets=buckets)
    assert null == median
    assert encode_ids([*train, None], [None], "dense", buckets=buckets) == [NULL]


def automatic_edges(values, clicks):
    rows = {"x": list(values), "clicked": list(map(int, clicks))}
    return fit_and_encode({"dense": {"x": {"buckets": "auto"}}}, [rows], {"x": [0]}).features.coders[0].edges


def test_automatic_buckets_find_a_spike_and_keep_the_quartiles():
    values = np.arange(2000) % 100
    assert automatic_edges(values.tolist(), (values >= 60) & (values < 63)) == (25, 50, 60, 63, 75)


@pytest.mark.parametrize(("values", "edges"), [(range(100), (25, 50, 75)), ([5, 5], ()), ([None], ())])
def test_automatic_buckets_without_clicks_are_the_quartiles(values, edges):
    assert automatic_edges(values, [0] * len(values)) == edges


@pytest.mark.parametrize("seed", range(3))
def test_automatic_buckets_are_the_best_of_all_choices_of_edges(seed):
    rng, values = np.random.default_rng(seed), np.arange(12).repeat(60)
    clicks = rng.random(len(values)) < rng.uniform(0.2, 0.8, 12)[values]

    def cost(edges):
        buckets = np.searchsorted(edges, values, side="right")
        rates = np.bincount(buckets, clicks) / np.bincount(buckets)
        return log_loss(clicks, rates[buckets], normalize=False) + EDGE_PRICE * len(edges)

    optional = [1, 2, 4, 5, 7, 8, 10, 11]
    choices = [sorted([3, 6, 9, *more]) for n in range(9) for more in combinations(optional, n)]
    best = min(choices, key=cost)
    assert 3 < len(best) < 11
    assert list(automatic_edges(values.tolist(), clicks)) == best


def test_a_price_has_one_bucket_in_any_precision():
    texts = ["0.99", "1.99", "2.99", "4.99", "9.99", "14.99", "19.99", "29.99"]
    forms = [texts, [float(np.float32(text)) for text in texts], list(map(Decimal, texts))]
    for train in forms:
        assert (
            encode_ids(train, [x for form in forms for x in form], "dense", buckets=8) == [*range(2, 10)] * 3
        )
    column = Column(name="x", role="dense")
    assert read_rows({"x": pa.array(forms[2])}, [column])[0].to_pylist() == list(map(float, texts))


def test_hour_and_weekday_follow_the_zone_across_summer_time():
    rows = {"t": ["2024-03-31T00:59:59Z", 1711846800, "2024-03-31 22:30", None, "0001-01-01"]}
    paris = fit_and_encode({"times": {"t": {"zone": "Europe/Paris"}}}, [rows], rows).inputs.ids[:4] - 2
    assert paris.tolist() == [[1, 6], [3, 6], [0, 0], [NULL - 2] * 2]


def test_count_encoding():
    train = {"c": ["a"] * 7 + ["b"] * 3 + ["rare", "scarce"]}
    roles = {"categorical": {"c": {"count": True, "embed": False}}}
    inputs = fit_and_encode(roles, [train], {"c": ["a", "b", "rare", "new", None]}).inputs
    logs = np.log1p([7] * 7 + [3] * 3 + [0, 0])
    np.testing.assert_allclose(
        inputs.dense[:, 0], (np.log1p([7, 3, 0, 0, 0]) - logs.mean()) / logs.std(), atol=1e-6
    )
    assert inputs.ids.shape == (5, 0)


@pytest.mark.parametrize("coder", [{}, {"hash": 1000}], ids=str)
def test_a_new_id_or_a_null_counts_as_no_rarer_than_any_training_row(coder):
    roles = {"categorical": {"c": {"count": True} | coder}}
    inputs = fit_and_encode(roles, [{"c": ["a"] * 60 + ["b"] * 40}], {"c": ["b", "new", None]}).inputs
    np.testing.assert_allclose(inputs.dense[:, 0], -np.sqrt(60 / 40), rtol=1e-6)


def test_embed_off_alone_gives_both_statistics():
    inputs = fit_and_encode({"categorical": {"c": {"embed": False}}}, [{"c": [*"aab"]}], {"c": ["a"]}).inputs
    assert (inputs.dense.shape, inputs.ids.shape) == ((1, 2), (1, 0))


def test_target_encoding_needs_no_label_and_gives_an_id_one_value():
    train = {"c": list("aaaabbbbb"), "clicked": [1, 1, 1, 0, 0, 0, 0, 0, 1]}
    roles = {"categorical": {"c": {"target": True, "smoothing": 2}}}
    values = fit_and_encode(roles, [train], {"c": ["a", "b", "a", "new"]}).inputs.dense[:, 0]
    overall = 4.5 / 10
    rates = np.array([(3 + 2 * overall) / 6, (1 + 2 * overall) / 7, (3 + 2 * overall) / 6, overall])
    np.testing.assert_allclose(values, np.log(rates / (1 - rates) * (1 - overall) / overall), atol=1e-6)
