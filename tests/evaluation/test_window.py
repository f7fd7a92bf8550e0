import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.drift.request_log_format import with_format
from ctrflow.evaluation.drift.window import files_so_far, labelled_scores


@pytest.fixture
def join(tmp_path):
    """The labels and the scores that these lines of a labels file give."""
    log = {
        "ctrflow_request_id": ["007", "007", "7", "7"],
        "ctrflow_row": [0, 1, 0, 1],
        "ctrflow_version": ["1"] * 4,
        "ctrflow_role": ["champion"] * 4,
        "ctrflow_score": [0.125, 0.25, 0.5, 0.75],
    }
    pq.write_table(pa.table(log), tmp_path / "log.parquet")

    def read(*lines, header="ctrflow_request_id,ctrflow_row,clicked"):
        (tmp_path / "labels.csv").write_text("\n".join([header, *lines]))
        files = (files_so_far(name, tmp_path) for name in ("log.parquet", "labels.csv"))
        return [
            part.tolist() for part in labelled_scores([1], *files, Column(name="clicked", role="label"), 9)
        ]

    return read


def test_labels_find_their_rows_and_a_click_wins(join):
    assert join("7,1.0,0", "007,0e0,0", "unlogged,0,1", "7,1,1") == [[0, 1], [0.125, 0.75]]
    assert join("7,1,1", "7,1,0") == [[1], [0.75]]
    with pytest.raises(InputError, match=r"labels\.csv has several labels .* Add the column ctrflow_row"):
        join("7,1", "7,0", header="ctrflow_request_id,clicked")
    assert join("7,1", header="ctrflow_request_id,clicked") == [[1], [0.5]]


@pytest.mark.parametrize("line", ["7,,1", "7,n/a,1", "7,-1,1", "7,0.5,1", "7,1e12,1", "7,first,1", ",0,1"])
def test_a_label_without_a_usable_key_is_refused(join, line):
    column = "ctrflow_row" if line[0] == "7" else "ctrflow_request_id"
    with pytest.raises(InputError, match=rf"labels\.csv, row 2, column {column}: this should be"):
        join("007,0,1", line)


def test_a_log_of_a_newer_format_is_refused(join, tmp_path):
    log = pq.read_table(path := tmp_path / "log.parquet")
    pq.write_table(with_format(log), path)
    assert pq.read_schema(path).metadata == {b"ctrflow.request_log": b"1"}
    assert join("7,1,1") == [[1], [0.75]]
    pq.write_table(log.replace_schema_metadata({"ctrflow.request_log": "2"}), path)
    with pytest.raises(InputError, match=r"log\.parquet has format 2, .* Upgrade ctrflow"):
        join("7,1,1")
