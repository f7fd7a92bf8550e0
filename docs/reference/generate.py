"""Writes the generated parts of configuration.md and python.md. With --check, fails if they are stale."""

import argparse
import re
import sys
from pathlib import Path

from config_tables import config_tables
from python_entries import python_entries

PAGES = {"configuration.md": config_tables, "python.md": python_entries}
GENERATED = re.compile(r"(?<=-->\n).*(?=<!-- End)", re.DOTALL)


def main() -> None:
    """Rewrites the part of each page between its two comments, or with --check only compares it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check = parser.parse_args().check
    for name, generate in PAGES.items():
        page = Path(__file__).with_name(name)
        head, tail = GENERATED.split(before := page.read_text(encoding="utf-8"))
        after = f"{head}\n{generate()}\n\n{tail}"
        if not is_check:
            page.write_text(after, encoding="utf-8")
        elif after != before:
            sys.exit(f"{name} does not match the source. Run `make docs`.")


if __name__ == "__main__":
    main()
