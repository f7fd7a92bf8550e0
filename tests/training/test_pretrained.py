"""Embedding tables that start from pretrained vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import ctrflow
from ctrflow.training.report import TrainingReport
from ctrflow.training.tables.pretrained import start_from_vectors
from ctrflow.training.tables.slices import RowRange
from tests.videos import TITLES, build_videos, video_log, video_table

LOG = video_log()


def best_auc(folder, **options):
    features = {
        "dense": [],
        "vectors": [],
        "categorical": {"video": {"min_count": 1, **options}},
        "automatic": False,
    }
    model = {"embedding_dim": 12, "linear": False}
    built = build_videos(folder, LOG, data={"label": "clicked", "join": []}, features=features, model=model)
    return TrainingReport.read(built.weights).best.metrics.auc


def test_rare_ids_are_ranked_by_their_pretrained_vectors(tmp_path):
    pq.write_table(video_table(TITLES - 2), tmp_path / "titles.parquet")
    pretrained = {"path": "titles.parquet", "vector": "title"}
    auc = best_auc(tmp_path, pretrained=pretrained)
    assert auc > best_auc(tmp_path) + 0.05
    pq.write_table(video_table(TITLES[::-1] - 2), tmp_path / "titles.parquet")  # no stage may be reused now
    assert auc > best_auc(tmp_path, pretrained=pretrained) + 0.05


@pytest.mark.parametrize("dim", [3, 8, 12])
def test_a_table_keeps_the_dot_products_of_the_vectors_and_its_other_rows(tmp_path, dim):
    rng = np.random.default_rng(0)
    vectors = 100 * rng.normal(size=(50, 3)) @ rng.normal(size=(3, 8))
    vectors[:5] = 0
    np.save(tmp_path / "vectors.npy", vectors.astype(np.float32))
    table, half = torch.ones(50, dim), torch.ones(25, dim)
    start_from_vectors(tmp_path / "vectors.npy", RowRange(table, range(50)))
    start_from_vectors(tmp_path / "vectors.npy", RowRange(half, range(1, 50, 2)))  # a process's part of it
    dots = vectors[5:] @ vectors[5:].T
    np.testing.assert_allclose(table[5:] @ table[5:].T, dots / dots.diagonal().mean(), atol=1e-4)
    torch.testing.assert_close(half, table[1::2])
    assert (table[:5] == 1).all()


@pytest.mark.parametrize(
    ("videos", "titles", "cause"),
    [
        (["a", "b"], [[1.0], [2.0]], "a vector for none of the"),
        ([7, 8, 7], [[1.0], [2.0], [3.0]], r'row 3, column video: "7" has a vector already'),
        ([7, 8, 9], [[1.0], [2.0, 1.0], [3.0]], "row 2, column title"),
    ],
)
def test_bad_vectors_are_refused(tmp_path, videos, titles, cause):
    pq.write_table(pa.table({"video": videos, "title": titles}), tmp_path / "titles.parquet")
    with pytest.raises(ctrflow.InputError, match=cause):
        best_auc(tmp_path, pretrained={"path": "titles.parquet", "vector": "title"})
