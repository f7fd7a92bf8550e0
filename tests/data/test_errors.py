"""An error about bad input carries fields, from which each audience's message is built."""

import copy

import pytest

from ctrflow import InputError
from ctrflow.cli.main import main
from ctrflow.config.data import FileFormat
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.splitting.intake import NoNewRows
from ctrflow.data.values.columns import Column
from ctrflow.errors import Remedy, TooFewRows


def test_a_bad_cell_gives_its_location_its_cause_and_each_remedy(tmp_path):
    (path := tmp_path / "log.csv").write_text("price\n1\n12 EUR\n")
    with pytest.raises(InputError) as caught:
        list(RawFile(DataFile(str(path)), FileFormat(), ["price"]).read([Column(name="price", role="dense")]))
    error, start = caught.value, f'{path}, row 2, column price: "12 EUR" is not a number.'
    assert (error.file, error.row, error.column) == (str(path), 2, "price")
    assert error.cause == '"12 EUR" is not a number.'
    assert str(error) == f"{start} Fix the value, add it to data.nulls, or list price under categorical."
    assert error.message("flags") == str(error)
    assert error.message("client") == f"{start} Send a number or null."


def test_a_plain_text_is_the_message_for_everyone():
    error = InputError("Set data.encoding.")
    assert {str(error), error.message("flags"), error.message("client")} == {"Set data.encoding."}


@pytest.mark.parametrize(
    "error",
    [
        InputError("text"),
        InputError("is bad.", Remedy("Set a.", "Set --a.", "Send b."), file="log.csv", row=2, column="x"),
        TooFewRows("too few.", "Add some.", file="log.csv"),
        NoNewRows(has_corrections=True),
    ],
)
def test_an_error_is_rebuilt_with_its_fields(error):
    """`copy` rebuilds an exception by `__reduce__`, as Dask does when one leaves a worker."""
    rebuilt = copy.deepcopy(error)
    assert (type(rebuilt), str(rebuilt), vars(rebuilt)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            b"1,see data.columns\n",
            '"1,see data.columns\\n". The formats are Parquet',
        ),
        (b"1,2\nclicked,x\n1,2\n", "Move the header up, or set --skip-rows to 1."),
        (b"clicked,x\n1,caf\xe9\n", "Name its encoding in --encoding, such as"),
        (b"1,2\n", "name its columns in --columns. For another separator, set --separator"),
        (b"clicked;x\n1;1.234\n0;2.345\n", 'Set --decimal to "." or ",".'),
    ],
)
def test_init_names_flags_and_leaves_the_users_values_alone(tmp_path, monkeypatch, capsys, content, expected):
    monkeypatch.setattr("ctrflow.cli.main._set_up_logging", lambda: None)  # it would outlast the test
    (path := tmp_path / "log.csv").write_bytes(content)
    assert main(["init", str(path), "--label", "clicked"]) == 2
    assert expected in capsys.readouterr().err
