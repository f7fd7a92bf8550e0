"""Reading the README and the docs."""

import re
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).parents[1]
# A page is named by its path under docs/, such as "serving" or "reference/routes".
PAGES = {name: ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING")} | {
    str(path.relative_to(ROOT / "docs").with_suffix("")): path for path in sorted(ROOT.glob("docs/**/*.md"))
}
IN_THE_CONFIG = "# in ads.yaml"  # starts a YAML block that the reader adds to the config


def parse_yaml(text):
    return YAML(typ="safe", pure=True).load(text)


def blocks(page, *languages):
    """Each with its language, in order."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def code(page, language):
    return [text for _, text in blocks(page, language)]


def shell_lines(text):
    return [re.sub(r"\s+#.*", "", line) for line in text.replace("\\\n", "").splitlines()]
