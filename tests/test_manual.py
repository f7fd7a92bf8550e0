"""What the manual names exists. tests/flows/test_manual.py follows it."""

import re
import shlex

import pytest

from ctrflow.cli.arguments import parse
from tests.manual import PAGES, ROOT, code, shell_lines

each_page = pytest.mark.parametrize("page", PAGES)
NAMES = {path.resolve(): name for name, path in PAGES.items()}
PLACEHOLDERS = {"N": "2", "VERSION": "2", "PERCENT": "5"}


def prose(page):
    return re.sub(r"^```.*?^```", "", PAGES[page].read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors(NAMES[target.resolve()]), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    """It leads to the benchmarks' pages through their index."""
    linked = {
        NAMES.get((PAGES[index].parent / file).resolve())
        for index in ("README", "benchmarks/README")
        for file in re.findall(r"\]\(([\w/-]+\.md)", prose(index))
    }
    assert set(PAGES) - linked == {"README"}


def test_the_tutorial_has_the_readmes_commands():
    readme, tutorial = (
        {line for text in code(p, "sh") for line in shell_lines(text)} for p in ("README", "tutorial")
    )
    assert readme - tutorial == {"make demo", "make test"}


@each_page
def test_commands_have_real_flags(page):
    typed = [line for text in code(page, "sh") for line in shell_lines(text)]
    named = [re.sub(r"[][…]", "", text) for text in re.findall(r"`(ctrflow [\w-]+ [^`]+)`", prose(page))]
    for words in map(shlex.split, typed + named):
        if words[:1] == ["ctrflow"] and words[1] != "COMMAND":
            parse([PLACEHOLDERS.get(word, word) for word in words[1:]])
        elif words[:1] == ["python"]:
            source = (ROOT / words[1]).read_text()
            assert [flag for flag in words if flag.startswith("--") and f'"{flag}"' not in source] == [], (
                words
            )


@each_page
def test_source_files_that_are_named_exist(page):
    for path in re.findall(
        r"`((?:ctrflow|kernels|models|flows|tasks|tests|benchmarks|infra)/(?!LABEL)[\w./]*)`", prose(page)
    ):
        assert (ROOT / path).exists(), path
