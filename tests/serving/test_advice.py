import pytest

from ctrflow import InputError
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.requests import RequestReader
from ctrflow.serving.protocol.limits import message_of

TIME = "2024-01-31T18:00:00Z"


@pytest.mark.parametrize(
    ("role", "time_format", "value", "end"),
    [
        ("dense", None, "12 EUR", "is not a number. Send a number or null."),
        ("dense", None, b"\xff", "is not UTF-8. Send it as UTF-8."),
        ("multi_hot", None, ["\ud800"], "is not UTF-8. Send it as UTF-8."),
        ("calendar", None, "soon", f"is not a time. Send a time such as {TIME}."),
        ("calendar", None, 5, f"is no time since 1970. Send a time such as {TIME}."),
        ("calendar", None, "1/2/2024", f"its month first. Send a time such as {TIME}."),
        ("calendar", "s", 1e15, f"since 1970 in s. Send a time such as {TIME}."),
        ("calendar", "%d.%m.%y", "soon", f"does not fit the pattern %d.%m.%y. Send a time such as {TIME}."),
    ],
)
def test_a_client_is_told_what_to_send_and_not_what_to_configure(role, time_format, value, end):
    column = Column(name="No. of x", role=role, time_format=time_format)
    reader = RequestReader([column], [column], [])
    with pytest.raises(InputError, match=r"row 1, column No\. of x: ") as caught:
        reader.read(reader.select({column.name: [value]}))
    assert message_of(caught.value).endswith(end)
    if role == "calendar":
        assert reader.read(reader.select({column.name: [TIME]})).numbers[0, 0] == 1706724000


def test_a_clients_own_value_is_never_rewritten():
    column, value = Column(name="x", role="calendar"), "x. Set time_format"
    reader = RequestReader([column], [column], [])
    with pytest.raises(InputError) as caught:
        reader.read(reader.select({"x": [value]}))
    assert message_of(caught.value).endswith(f'"{value}" is not a time. Send a time such as {TIME}.')
