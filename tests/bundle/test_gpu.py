"""The GPU back end against the CPU's. Without a GPU, the same steps run in plain torch, with no graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ctrflow
from ctrflow.bundle import gpu
from ctrflow.bundle.batch import Batch
from tests.synthetic import EVERY_OPERATOR, build, click_log

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
ONLY = {"dense": [], "categorical": [], "multi_hot": []}


def on_device(folder):
    if HAS_GPU:
        return ctrflow.load(folder, "cuda")
    model = ctrflow.load(folder)
    model._backend = gpu.GpuBackend(folder, model._manifest, model._features, torch.device("cpu"))
    return model


def assert_agrees(folder):
    ours, reference, columns = on_device(folder), ctrflow.load(folder), click_log(9000, seed=5).to_pydict()

    def first(rows, **changes):
        return {name: values[:rows] for name, values in columns.items()} | changes

    long_bag = [f"t{n % 14}" for n in range(5000)]  # more ids than a small graph holds
    shared = first(8300, tags=["t1|t7|t7"], user=[3])
    for requests in (
        *([first(rows)] for rows in (0, 8, 5, 1, 500, 300, 9000)),  # a smaller one follows a larger
        [first(3, tags=[long_bag, [], "t2"])],
        [first(9, tags=[[]])],
        [first(7), shared, first(1), first(40, tags=["t4"])],
    ):
        batch = Batch.of([reference._encode(request) for request in requests])
        np.testing.assert_allclose(ours._score_batch(batch), reference._score_batch(batch), rtol=0, atol=1e-5)


def test_it_scores_as_the_cpu_does(built, every_operator):
    assert_agrees(built.bundle)
    assert_agrees(every_operator.bundle)


@pytest.mark.parametrize(
    ("kind", "features", "tables"),
    [
        ("dlrm", {"multi_hot": []}, "fp16"),
        ("wide_deep", EVERY_OPERATOR, "int8"),
        pytest.param("deepfm", ONLY | {"multi_hot": {"tags": {"pooling": "mean"}}}, "int8", marks=needs_gpu),
        pytest.param("dcn", ONLY | {"dense": ["price"]}, "fp32", marks=needs_gpu),
        pytest.param("dcn_v2", {"dense": []}, "fp16", marks=needs_gpu),
    ],
)
def test_other_models_and_smaller_tables(tmp_path, kind, features, tables):
    changes = {"model": {"type": kind}, "features": features, "serving": {"tables": tables}}
    assert_agrees(build(tmp_path, click_log(1000), train={"epochs": 1}, **changes).bundle)


@needs_gpu
def test_a_version_loads_while_others_score(built, every_operator):
    rows, models = click_log(300, seed=6).to_pydict(), [on_device(b.bundle) for b in (built, every_operator)]
    expected = [model.predict(rows) for model in models]
    with ThreadPoolExecutor(3) as pool:
        loading = pool.submit(lambda: [on_device(built.bundle).predict(rows) for _ in range(3)])
        while not loading.done():
            np.testing.assert_array_equal(list(pool.map(lambda m: m.predict(rows), models)), expected)
    np.testing.assert_array_equal(loading.result(), [expected[0]] * 3)


@needs_gpu
def test_scores_that_differ_from_the_cpus_are_refused(built, monkeypatch):
    forward = gpu.GpuBackend.forward
    monkeypatch.setattr(gpu.GpuBackend, "forward", lambda *arguments: forward(*arguments) * 0.99)
    with pytest.raises(ctrflow.CtrflowError, match="differ from the CPU's"):
        on_device(built.bundle)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named(built):
    with pytest.raises(ctrflow.InputError, match="no GPU"):
        ctrflow.load(built.bundle, "cuda")
