"""Checks that the manual's links resolve and that the README links to every page."""

import re

from support.programs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def extract_anchors(page):
    """Returns the heading anchors that GitHub generates for `page`."""
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def extract_links(page):
    for target in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", read_without_code_blocks(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_manual_has_no_broken_links():
    broken_links = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in extract_links(page)
        if not target.exists() or (anchor and anchor not in extract_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    assert set(PAGES[1:]) - {target for target, _ in extract_links(PAGES[0])} == set()
