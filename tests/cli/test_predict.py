import os

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

import ctrflow
from ctrflow.config.schema import Config
from tests import processes
from tests.synthetic import click_log, run_stages, settings
from tests.tables import Database

LOG = click_log(30, seed=2).drop_columns("clicked")


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.parquet"])
def test_one_line_for_each_row_in_order(built, tmp_path, name):
    rows = LOG.select(LOG.column_names[::-1])
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(rows, tmp_path / name)
    else:
        pyarrow.csv.write_csv(
            rows, tmp_path / name, pyarrow.csv.WriteOptions(delimiter="\t" if "tsv" in name else ",")
        )
    done = processes.ctrflow("predict", built.bundle, tmp_path / name)
    header, *scores = done.stdout.splitlines()
    assert (done.returncode, header, done.stderr) == (0, "score", "")
    np.testing.assert_array_equal(np.array(scores, np.float32), ctrflow.load(built.bundle).predict(LOG))


def test_a_file_is_read_as_the_logs_were_unless_it_is_plain(tmp_path):
    def write(name, log, encoding, separator=",", title=None):
        lines = [[title or ",".join(log.column_names)], *(row.values() for row in log.to_pylist())]
        text = "".join(separator.join(map(str, cells)) + "\n" for cells in lines).replace("Oslo", "Łódź")
        text = text if separator == "," else text.replace(".", ",")
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    log = click_log(1000)
    write("clicks.csv", log, "cp1250", "~", "an~export")
    form = {
        "encoding": "cp1250",
        "decimal": ",",
        "separator": "~",
        "skip_rows": 1,
        "columns": log.column_names,
    }
    bundle = run_stages(Config.model_validate(settings(data=form)), tmp_path).bundle
    rows = [row | {"city": row["city"] and row["city"].replace("Oslo", "Łódź")} for row in LOG.to_pylist()]
    for path in (write("as-logs", LOG, "cp1250", "~", "an~export"), write("plain", LOG, "utf-8")):
        scores = processes.ctrflow("predict", bundle, path).stdout.split()[1:]
        np.testing.assert_array_equal(np.array(scores, np.float32), ctrflow.load(bundle).predict(rows))
    assert processes.ctrflow("predict", bundle, tmp_path / "plain", "--separator", "~").returncode == 2


def test_the_output_changes_only_when_every_row_is_scored(built, tmp_path):
    rows, out = tmp_path / "rows.csv", tmp_path / "out.csv"
    pyarrow.csv.write_csv(LOG, rows)
    done = processes.ctrflow("predict", built.bundle, rows, "-o", out)
    assert (done.stdout, done.stderr) == ("", f"Wrote the scores of 30 rows to {out}.\n")
    scores = out.read_text()
    assert len(scores.splitlines()) == 31

    assert "is the input file" in processes.ctrflow("predict", built.bundle, rows, "-o", rows).stderr
    rows.write_text(rows.read_text() + "1,1,Oslo,free,\n")
    done = processes.ctrflow("predict", built.bundle, rows, "-o", out)
    assert done.returncode == 2
    assert 'rows.csv, row 31, column price: "free" is not a number' in done.stderr
    assert out.read_text() == scores
    assert sorted(tmp_path.iterdir()) == [out, rows]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("count", [1, 30, 20_000])  # the last fills the largest CUDA graph, and leaves a rest
def test_a_gpu_gives_the_scores_of_the_cpu(built, tmp_path, count):
    log = click_log(count, seed=2)
    pyarrow.parquet.write_table(log, rows := tmp_path / "rows.parquet")
    done = processes.ctrflow("predict", built.bundle, rows, "--device", "cuda")
    assert done.returncode == 0, done.stderr
    scores = np.array(done.stdout.split()[1:], np.float32)
    np.testing.assert_allclose(scores, ctrflow.load(built.bundle).predict(log), atol=1e-5)


def test_a_missing_gpu_is_named_and_the_output_is_kept(built, tmp_path):
    pyarrow.csv.write_csv(LOG, rows := tmp_path / "rows.csv")
    (out := tmp_path / "out.csv").write_text("earlier")
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = processes.ctrflow("predict", built.bundle, rows, "-o", out, "--device", "cuda", env=without_gpu)
    assert (done.returncode, out.read_text()) == (2, "earlier")
    assert "There is no GPU that torch can use. Choose the device cpu" in done.stderr


def test_a_querys_scores_replace_an_earlier_output(built, tmp_path, monkeypatch):
    Database(f"sqlite:///{tmp_path}/rows.db", monkeypatch).append(LOG)
    (out := tmp_path / "out.csv").write_text("old")
    query = ["${WAREHOUSE_URL}", "--query", "select * from logs"]
    assert processes.ctrflow("predict", built.bundle, *query, "-o", out).stderr.startswith("Wrote the scores")
    scores = np.array(out.read_text().split()[1:], np.float32)
    np.testing.assert_array_equal(scores, ctrflow.load(built.bundle).predict(LOG))
