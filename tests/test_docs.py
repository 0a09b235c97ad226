"""The manual agrees with the code, and its links lead somewhere."""

import re

import flag_tables
import pytest

from tests.support.data import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"(?:\]\(|src=\")(?!https?:)([^)\"]+)", page.read_text(encoding="utf-8"))
    broken = []
    for link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_that_the_code_names_exists():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "privateset").rglob("*.py")]
    named = set(re.findall(r"docs/[\w-]+\.md", "".join(sources)))
    assert "docs/inputs.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_tables_of_flags_are_those_of_the_commands():
    page = flag_tables.PAGE.read_text(encoding="utf-8")
    assert flag_tables.with_tables(page) == page
    assert flag_tables.with_tables(page.replace("| `--spc` |", "| `--gone` |")) == page
