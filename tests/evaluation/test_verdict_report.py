import pytest
from markdown_it import MarkdownIt

from ctrflow.evaluation.gate.verdict import Check, SliceCheck, conclude
from ctrflow.evaluation.reports.verdict import MAX_SLICES, to_markdown


def piece(label, lower_bound=0.0):
    figures = {"rows": 1200, "champion_logloss": 0.5, "difference": 0.02, "margin": 0.01}
    return SliceCheck(column="city", label=label, status="passed", lower_bound=lower_bound, **figures)


def report(*pieces, reason="fine"):
    check = Check(name="slices", status="failed", reason=reason, figures={"slices_judged": 3}, slices=pieces)
    return to_markdown(conclude([check], "auto"), "ads", 2, 1)


@pytest.mark.parametrize(
    "text",
    [
        "a | b",
        "<b>new</b> &amp; improved",
        "![logo](logo.png) [sale](/sale)",
        "*a* __b__ _c_d_ ~~e~~ `f` \\",
        "ann@example.com`<i>`",
        "https://example.com/a_b|<i>",
    ],
)
def test_text_from_the_logs_stays_text(text):
    tokens = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(report(piece(text), reason=text))
    )
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} <= {"text", "code_inline"}
    assert ["".join(part.content for part in cell) for cell in cells].count(text) == 2


def test_figures_are_listed_and_the_worst_slices_come_first():
    text = report(
        piece("small", None), *(piece(f"s{n}", n / 1000) for n in range(MAX_SLICES)), reason="a\n\nb"
    )
    assert "Judged against version 1: a b." in text
    assert "| slices | slices_judged | 3 |" in text
    lines = text.partition(f"({MAX_SLICES} of {MAX_SLICES + 1})")[2].splitlines()[4:]
    assert lines[0] == "| city | s49 | passed | 1,200 | 0.5 | 0.02 | 0.049 | 0.01 |"
    assert (len(lines), "small" in text) == (MAX_SLICES, False)
