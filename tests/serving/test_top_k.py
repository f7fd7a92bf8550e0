"""The best candidates of a request or of a catalogue, by the blend of the tasks, over each protocol."""

import numpy as np
import pyarrow as pa
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

import ctrflow
from ctrflow.bundle import ranking
from ctrflow.bundle.scoring import Bundle
from tests.processes import call, serving
from tests.serving.traffic import infer
from tests.synthetic import build, click_log
from tests.videos import VIDEOS, build_videos, video_log

CONTEXT = {"user": ["3"], "seconds": [20.0]}
REQUEST = CONTEXT | {"video": [str(video) for video in range(100, 140)]}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder, blend = tmp_path_factory.mktemp("top_k"), {"finished": 2, "clicked": -1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        return build_videos(folder, video_log(2000), serving={"blend": blend}, train={"epochs": 2}).bundle


@pytest.fixture(scope="module")
def model(bundle):
    return ctrflow.load(bundle)


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


@pytest.mark.parametrize("k", [1, 7, 1000])
def test_the_best_rows_come_first_by_the_blend(model, k):
    scores, best = model.predict_all(REQUEST), model.top_k(REQUEST, k)
    np.testing.assert_allclose(scores["blend"], 2 * scores["score_finished"] - scores["score"], atol=1e-6)
    assert best["indices"].tolist() == np.argsort(-scores["blend"])[:k].tolist()
    assert all(np.array_equal(best[name], own[best["indices"]]) for name, own in scores.items())


def test_a_request_without_candidates_ranks_the_whole_side_table(model, monkeypatch):
    monkeypatch.setattr(ranking, "PIECE_ROWS", 700)
    blend = model.predict_all(CONTEXT | {"video": list(range(VIDEOS))})["blend"]
    assert model.top_k(CONTEXT, 5)["keys"].tolist() == [str(video) for video in np.argsort(-blend)[:5]]
    monkeypatch.setattr(ranking, "MAX_CATALOGUE", VIDEOS - 1)
    with pytest.raises(ctrflow.InputError, match="has 3,000 keys, and at most 2,999"):
        model.top_k(CONTEXT, 5)


@pytest.mark.parametrize(("rows", "named"), [(REQUEST, "indices"), (CONTEXT, "keys")])
def test_every_protocol_gives_the_same_best_rows(model, server, rows, named):
    expected = model.top_k(rows, 4)
    answer = call(f"{server.url}/invocations", {"inputs": rows, "params": {"top_k": 4}})[1]
    assert answer[named] == expected[named].tolist()
    np.testing.assert_allclose(answer["predictions"], expected["score"], atol=1e-6)
    tensors = {name: np.array(own, float if name == "seconds" else object) for name, own in rows.items()}
    addresses = {tritonclient.http: server.url.removeprefix("http://"), tritonclient.grpc: server.grpc}
    for library, address in addresses.items():
        with library.InferenceServerClient(address) as client:
            result = infer(library, client, tensors, parameters={"top_k": 4})
            assert list(map(int, result.as_numpy(named))) == list(map(int, expected[named]))
            np.testing.assert_allclose(result.as_numpy("blend"), expected["blend"], atol=1e-6)
            with pytest.raises(InferenceServerException, match='Did you mean "top_k"'):
                infer(library, client, tensors, parameters={"topk": 4})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"params": {"temperature": 1}}, 'There is no parameter "temperature"'),
        ({"top_k": 3}, 'under "params"'),
        ({"params": [3]}, 'under "params"'),
        *(({"params": {"top_k": k}}, "must be a whole number from 1") for k in (0, -1, 2.5, "3", True)),
    ],
)
def test_a_bad_parameter_is_refused(server, fields, cause):
    status, answer, _ = call(f"{server.url}/invocations", {"inputs": REQUEST} | fields)
    assert status == 400 and cause in answer["message"]


def test_a_blend_names_labels(tmp_path):
    with pytest.raises(ValueError, match='"like" is no label'):
        build_videos(tmp_path, serving={"blend": {"like": 1}})


def test_a_catalogue_request_keeps_its_other_columns_and_may_not_hold_the_side_tables(bundle, model):
    record = {"User": "3", "seconds": 20.0, "request": "r1"}
    assert Bundle(bundle).catalogues.find([record]).context == CONTEXT | {"request": ["r1"]}
    with pytest.raises(ctrflow.InputError, match=r'no column "seconds"\.'):
        model.top_k({"user": ["3"]}, 3)
    with pytest.raises(ctrflow.InputError, match='has "title" but not "video"'):
        model.top_k([record | {"title": [0.0] * 12}], 3)


def test_a_catalogue_holds_only_the_keys_that_exist_at_the_requests_time(tmp_path):
    start, later = 1_700_000_000, 1_700_050_000
    lines = [*(f"{user},{start},{user}" for user in range(40)), f"0,{later},5", f"new,{later},3"]
    (tmp_path / "users.csv").write_text("\n".join(["user,since,spent", *lines]) + "\n")
    data = {"time": "time", "join": [{"path": "users.csv", "key": "user", "time": "since"}]}
    features = {"dense": ["price", "spent"], "categorical": [], "multi_hot": []}
    model = ctrflow.load(build(tmp_path, click_log(1000, start=start), data=data, features=features).bundle)
    old = set(map(str, range(40)))
    for time, keys in ((start - 1, set()), (later - 1, old), (later, old | {"new"}), (None, old | {"new"})):
        for rows in ([{"price": 3, "time": time}], pa.table({"price": [3], "time": [time]})):
            assert sorted(model.top_k(rows, 100)["keys"]) == sorted(keys)
    with pytest.raises(ctrflow.InputError, match="column time"):
        model.top_k([{"price": 3, "time": "soon"}], 3)
