"""What holds for the manual as a whole."""

import re

import pytest

from tests.manual import test_guides, test_reference
from tests.manual.support import PAGES, blocks
from tests.support import ROOT


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_each_page_with_an_example_has_a_test():
    tests = vars(test_guides) | vars(test_reference)
    assert [page for page in PAGES if blocks(page) and f"test_{page.lower()}" not in tests] == []


@pytest.mark.parametrize("page", [*sorted(PAGES), "changelog"])
def test_links_lead_to_a_file_and_a_heading(page):
    path = PAGES.get(page, ROOT / "CHANGELOG.md")
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(path)))
    assert [link for link in links if not resolves(path, link)] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README"].read_text()
    assert [page for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []
